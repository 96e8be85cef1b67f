// Lowers verified IR to LLVM IR text: control flow by hand, and every other op by its template.

#include "ir/metadata.hpp"
#include "ir/passes.hpp"

namespace rocke {
namespace {

constexpr size_t kMaxOutputBytes = size_t{1} << 28;

std::string constant(const Op& op, const Type& type) {
  const Int value = op.get<Int>("value");
  if (!type.element) fail(ROCKE_ERROR_IR, op.where(), ": a ", type, " cannot be a constant");
  const Scalar& element = *type.element;
  if (value == 0 && (type.is_vector() || element.is_float)) return "zeroinitializer";
  std::string text = element.bits > 1 ? cat(value) : value ? "true" : "false";
  if (element.is_float) {
    const std::string bits = hexadecimal(static_cast<uint64_t>(value), 1, true);
    text = cat("bitcast (i", element.bits, " u0x", bits, " to ", element.llvm, ")");
  }
  return type.is_vector() ? cat("splat (", element.llvm, " ", text, ")") : text;
}

void append_attribute(std::string& out, const Attribute& attribute) {
  if (const auto* number = std::get_if<Int>(&attribute)) return write(out, *number);
  if (const auto* word = std::get_if<std::string>(&attribute)) return write(out, *word);
  const auto& items = std::get<std::vector<Int>>(attribute);
  write(out, "<", items.size(), " x i32> <");
  for (size_t i = 0; i < items.size(); ++i) write(out, i ? ", i32 " : "i32 ", items[i]);
  out += '>';
}

class Function {
 public:
  Function(const Kernel& kernel, const Target& target, const Flavor& flavor, Metadata& metadata)
      : types_(kernel.types),
        target_(target),
        flavor_(flavor),
        metadata_(metadata),
        names_(types_.size()) {}

  std::string parameter(const std::string& name, Value value) {
    const Type& type = types_[value];
    std::string text = spelt(type);
    const auto extra = target_.parameter_attributes.find(type.place);
    if (extra != target_.parameter_attributes.end() && !extra->second.empty()) {
      write(text, " ", extra->second);
    }
    return cat(text, " ", names_[value] = "%arg." + name);
  }

  void label(const std::string& name) { write(body, label_ = name, ":\n"); }

  void block(const std::vector<Op>& ops) {
    for (const Op& op : ops) {
      if (op.name == "const") {
        names_[op.results.at(0)] = constant(op, types_[op.results.at(0)]);
      } else if (op.name == "shared_alloc") {
        allocate(op);
      } else if (op.name == "for") {
        loop(op);
      } else if (op.name == "while") {
        while_loop(op);
      } else if (op.name == "if") {
        branch(op);
      } else if (op.name != "yield") {
        expand(op);
      }
    }
  }

  std::string globals, body, attributes;

 private:
  // The values that arrive at a phi, and the block that they come from.
  struct Edge {
    std::vector<std::string> names;
    std::string label;
  };

  // An op mostly has the type that it had last time, and so the same template.
  struct LastUse {
    const OpDef* declared;
    const Type* type;
    const Template* pattern;
  };

  int64_t address_space(const std::string& name) const {
    const auto& spaces = target_.address_spaces;
    if (const auto found = spaces.find(name); found != spaces.end()) return found->second;
    fail(ROCKE_ERROR_IR, "no address space ", quote(name), "; ", choices(name, keys_of(spaces)));
  }

  void spell(std::string& out, const Type& type) const {
    if (type.is_vector()) return write(out, "<", type.length, " x ", type.element->llvm, ">");
    if (type.element) return write(out, type.element->llvm);
    write(out, "ptr addrspace(", address_space(type.place), ")");
  }

  std::string spelt(const Type& type) const {
    std::string text;
    spell(text, type);
    return text;
  }

  std::string fresh(std::string_view stem) { return cat(stem, ++count_); }

  void define(const Values& values) {
    for (const Value value : values) {
      if (!types_[value].is_token()) names_[value] = fresh("%v");
    }
  }

  void emit(const Op& op, std::string_view instruction) {
    write(body, "  ", instruction, metadata_.on_instruction(op.location), "\n");
  }

  void allocate(const Op& op) {
    const std::string& name = names_[op.results.at(0)] = cat("@shared.", allocations_++);
    write(globals, name, " = internal addrspace(", address_space("shared"), ") global [",
          op.get<Int>("bytes"), " x i8] undef, align ", op.get<Int>("align"), "\n");
  }

  const LastUse& use_of(const Op& op) {
    const Values& typed = op.results.empty() ? op.operands : op.results;
    const Type* type = typed.empty() ? nullptr : &types_[typed.back()];
    LastUse& last = last_uses_[op.name];
    if (!last.pattern || (type && *type != *last.type)) {
      const OpDef& declared = target_.declared(op.name);
      last = {&declared, type, &template_of(op, declared, type)};
    }
    return last;
  }

  const Template& template_of(const Op& op, const OpDef& declared, const Type* type) const {
    const auto& templates = flavor_.templates;
    auto found = type ? templates.find(cat(op.name, ".", *type)) : templates.end();
    if (found == templates.end()) found = templates.find(op.name);
    if (found != templates.end()) return *found->second;
    if (declared.llvm) return *declared.llvm;
    fail(ROCKE_ERROR_IR, op.where(), ": this target has no lowering for ", op.name);
  }

  void expand(const Op& op) {
    const LastUse& use = use_of(op);
    const Template& pattern = *use.pattern;
    define(op.results);
    const std::string temporary = pattern.needs_fresh_name ? fresh("%t") : "";
    text_.clear();
    for (const Template::Piece& piece : pattern.pieces) {
      text_ += piece.literal;
      if (!piece.name.empty()) substitute(op, *use.declared, piece, temporary);
      if (body.size() + text_.size() > kMaxOutputBytes) {
        fail(ROCKE_ERROR_IR, "the LLVM IR would have more than ", kMaxOutputBytes, " bytes");
      }
    }
    const bool is_attribute = op.name == "cluster" || op.name == "register_limit";
    for (size_t start = 0, end; start < text_.size(); start = end + 1) {
      end = std::min(text_.find('\n', start), text_.size());
      const std::string_view line = std::string_view(text_).substr(start, end - start);
      if (!line.empty()) is_attribute ? write(attributes, " ", line) : emit(op, line);
    }
  }

  void substitute(const Op& op, const OpDef& declared, const Template::Piece& piece,
                  std::string_view temporary) {
    if (piece.part.empty()) {
      if (const Attribute* given = op.find(piece.name)) return append_attribute(text_, *given);
      if (piece.name == "tmp") return write(text_, temporary);
    }
    const std::optional<Value> value = declared.value_named(op, piece.name);
    if (!value || types_[*value].is_token()) {
      fail(ROCKE_ERROR_IR, "the template of ", op.name, " uses ", piece.placeholder,
           ", which it does not have");
    }
    const Type& type = types_[*value];
    if (piece.part.empty()) return write(text_, names_[*value]);
    if (piece.part == "type") return spell(text_, type);
    if (type.is_vector()) return write(text_, "v", type.length, type.element->name);
    write(text_, type);
  }

  // From the present block. A loop's counter comes before the `values`.
  Edge edge(std::span<const Value> values, std::vector<std::string> counter = {}) const {
    for (const Value value : values) counter.push_back(names_[value]);
    return {std::move(counter), label_};
  }

  std::string phis(const Values& values, const Edge& first, const Edge& second) const {
    std::string lines;
    for (size_t i = 0; i < values.size(); ++i) {
      if (types_[values[i]].is_token()) continue;
      write(lines, "  ", names_[values[i]], " = phi ", spelt(types_[values[i]]), " [ ",
            first.names[i], ", %", first.label, " ], [ ", second.names[i], ", %", second.label,
            " ]\n");
    }
    return lines;
  }

  void loop(const Op& op) {
    const Region& region = op.regions[0];
    const std::string name = fresh("loop");
    const Value start = op.operands[0], stop = op.operands[1], step = op.operands[2];
    const Edge entry = edge(std::span(op.operands).subspan(3), {names_[start]});
    define(region.arguments);
    const std::string counter = cat(spelt(types_[start]), " ", names_[region.arguments[0]]);

    emit(op, cat("br label %", name));
    label(name);
    const size_t place = body.size();
    emit(op, cat("%", name, ".more = icmp slt ", counter, ", ", names_[stop]));
    emit(op, cat("br i1 %", name, ".more, label %", name, ".body, label %", name, ".end"));
    label(name + ".body");
    block(region.ops);
    const std::string hints = metadata_.on_loop();
    emit(op, cat("%", name, ".next = add nsw ", counter, ", ", names_[step]));
    emit(op, cat("br label %", name, ", !llvm.loop ", hints));
    const Edge again = edge(region.yielded(), {cat("%", name, ".next")});
    body.insert(place, phis(region.arguments, entry, again));
    label(name + ".end");
    for (size_t i = 0; i < op.results.size(); ++i) {
      names_[op.results[i]] = names_[region.arguments[1 + i]];
    }
  }

  void while_loop(const Op& op) {
    const Region& region = op.regions[0];
    const std::string name = fresh("while");
    const Edge entry = edge(op.operands);
    define(region.arguments);
    const std::string more = names_[region.arguments[0]];

    emit(op, cat("br label %", name));
    label(name);
    const size_t place = body.size();
    emit(op, cat("br i1 ", more, ", label %", name, ".body, label %", name, ".end"));
    label(name + ".body");
    block(region.ops);
    emit(op, cat("br label %", name, ", !llvm.loop ", metadata_.on_loop()));
    body.insert(place, phis(region.arguments, entry, edge(region.yielded())));
    label(name + ".end");
    for (size_t i = 0; i < op.results.size(); ++i) {
      names_[op.results[i]] = names_[region.arguments[i]];
    }
  }

  void branch(const Op& op) {
    const std::string name = fresh("if");
    const auto arm = [&](const Region& region, const char* which) {
      label(name + which);
      block(region.ops);
      emit(op, cat("br label %", name, ".end"));
      return edge(region.yielded());
    };
    emit(op,
         cat("br i1 ", names_[op.operands[0]], ", label %", name, ".then, label %", name, ".else"));
    const Edge first = arm(op.regions[0], ".then"), second = arm(op.regions[1], ".else");
    label(name + ".end");
    define(op.results);
    body += phis(op.results, first, second);
  }

  const std::vector<Type>& types_;
  const Target& target_;
  const Flavor& flavor_;
  Metadata& metadata_;
  std::vector<std::string> names_;
  std::unordered_map<std::string_view, LastUse> last_uses_;
  std::string label_, text_;
  size_t count_ = 0, allocations_ = 0;
};

void add_shared_bytes(const std::vector<Op>& ops, Int& total) {
  for (const Op& op : ops) {
    if (op.name == "shared_alloc") {
      const Int align = std::max(op.get<Int>("align"), Int{1});
      total = (total + align - 1) / align * align + op.get<Int>("bytes");
    }
    for (const Region& region : op.regions) add_shared_bytes(region.ops, total);
  }
}

void require_fit(const Kernel& kernel, const Target& target) {
  if (kernel.threads > target.max_threads) {
    fail(ROCKE_ERROR_IR, kernel.threads, " threads > ", target.max_threads, " cap on ",
         target.name);
  }
  Int shared = 0;
  add_shared_bytes(kernel.ops, shared);
  if (shared > target.shared_bytes) {
    fail(ROCKE_ERROR_IR, "LDS budget ", shared, " > ", target.shared_bytes, " cap on ", target.name,
         "; use a smaller tile or fewer stages");
  }
}

}  // namespace

std::string lower(const Kernel& kernel, const Target& target, std::string_view flavor, bool lines) {
  const auto spelling = target.flavors.find(flavor);
  if (spelling == target.flavors.end()) {
    fail(ROCKE_ERROR_ARGUMENT, "no LLVM flavor ", quote(flavor), " for ", target.name, "; ",
         choices(flavor, keys_of(target.flavors)));
  }
  require_fit(kernel, target);
  Metadata metadata(kernel.name, target.module_flags, lines ? target.line_tables : "");
  Function function(kernel, target, spelling->second, metadata);
  const std::string parameters = join(kernel.parameters, [&](const auto& parameter) {
    return function.parameter(parameter.first, parameter.second);
  });
  function.label("entry");
  function.block(kernel.ops);

  constexpr std::string_view kThreads = "$threads";
  std::string attributes;
  std::string_view rest = spelling->second.kernel_attributes;
  for (size_t at; (at = rest.find(kThreads)) != rest.npos;
       rest.remove_prefix(at + kThreads.size())) {
    write(attributes, rest.substr(0, at), kernel.threads);
  }
  // Around the body, which is too long to copy for nothing.
  std::string text = std::move(function.body);
  text.insert(0,
              cat("target datalayout = \"", spelling->second.datalayout, "\"\ntarget triple = \"",
                  target.triple, "\"\n\n", function.globals, "define ", target.calling_convention,
                  " void @", kernel.name, "(", parameters, ") #0", metadata.on_function(), " {\n"));
  write(text, "  ret void\n}\n\nattributes #0 = { ", attributes, rest, function.attributes,
        " }\n\n", metadata.text());
  return text;
}

}  // namespace rocke
