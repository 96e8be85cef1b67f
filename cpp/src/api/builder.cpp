#include "rocke/builder.h"

#include "api/boundary.hpp"

using rocke::fail;
using rocke::given;
using rocke::Op;
using rocke::Type;
using rocke::Values;

struct rocke_builder {
  // The loops and branches that are open, outermost first. Ops go to the last one's last region.
  std::vector<Op>& block() { return open.empty() ? kernel.ops : open.back().regions.back().ops; }

  Values own(const rocke_value* values, size_t count) const {
    const auto listed = given(values, count, "a list of values");
    for (const rocke_value value : listed) {
      if (value >= kernel.types.size()) fail(ROCKE_ERROR_ARGUMENT, value, " is not a value");
    }
    return {listed.begin(), listed.end()};
  }

  Values define(const std::vector<Type>& types) {
    Values values;
    for (const Type& type : types) values.push_back(kernel.define(type));
    return values;
  }

  void attribute(const char* name, rocke::Attribute value) {
    if (next.find(given(name, "name"))) fail(ROCKE_ERROR_IR, name, " is given twice");
    next.attributes.emplace_back(name, std::move(value));
  }

  Op take(std::string name, Values operands) {
    next.name = std::move(name);
    next.operands = std::move(operands);
    return std::exchange(next, {});
  }

  rocke_value add(Op op) {
    block().push_back(std::move(op));
    return block().back().results.empty() ? ROCKE_NO_VALUE : block().back().results[0];
  }

  void begin(Op op, Values arguments) {
    if (open.size() == rocke::kMaxNesting) {
      fail(ROCKE_ERROR_IR, "loops and branches nest more than ", rocke::kMaxNesting, " deep");
    }
    op.regions.push_back({std::move(arguments), {}});
    open.push_back(std::move(op));
  }

  const rocke_target* target = nullptr;
  rocke::Kernel kernel;
  std::vector<Op> open;
  Op next;
  rocke_status status = ROCKE_OK;
  std::string error;
};

namespace {

// Runs one call unless an earlier one has failed.
template <typename Body>
rocke_value sticky(rocke_builder* builder, Body body) {
  rocke_value value = ROCKE_NO_VALUE;
  if (!builder || builder->status) return value;
  builder->status = rocke::guarded([&] {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      value = body();
    }
  });
  if (builder->status) rocke::guarded([&] { builder->error = rocke_last_error(); });
  return value;
}

}  // namespace

rocke_builder* rocke_builder_create(const rocke_target* target, const char* name, int32_t threads) {
  auto* builder = new (std::nothrow) rocke_builder;
  sticky(builder, [&] {
    builder->target = given(target, "target");
    builder->kernel.name = given(name, "name");
    builder->kernel.threads = threads;
  });
  return builder;
}

void rocke_builder_destroy(rocke_builder* builder) { delete builder; }

rocke_status rocke_builder_status(const rocke_builder* builder) {
  return builder ? builder->status : ROCKE_ERROR_MEMORY;
}

const char* rocke_builder_error(const rocke_builder* builder) {
  return builder ? builder->error.c_str() : "there is no builder";
}

rocke_value rocke_builder_parameter(rocke_builder* builder, const char* name, const char* type) {
  return sticky(builder, [&] {
    const rocke_value value = builder->kernel.define(Type::parse(given(type, "type")));
    return builder->kernel.parameters.emplace_back(given(name, "name"), value).second;
  });
}

rocke_value rocke_builder_constant(rocke_builder* builder, const char* type, int64_t value) {
  sticky(builder, [&] {
    const rocke::Scalar* element = Type::parse(given(type, "type")).element;
    const bool is_double = element && element->is_float && element->bits == 64;
    builder->attribute("value", is_double ? rocke::wrap(value, *element) : rocke::Int{value});
  });
  return rocke_builder_op(builder, "const", nullptr, 0, type);
}

void rocke_builder_int(rocke_builder* builder, const char* name, int64_t value) {
  sticky(builder, [&] { builder->attribute(name, rocke::Int{value}); });
}

void rocke_builder_ints(rocke_builder* builder, const char* name, const int64_t* values,
                        size_t count) {
  sticky(builder, [&] {
    const auto items = given(values, count, "values");
    builder->attribute(name, std::vector<rocke::Int>(items.begin(), items.end()));
  });
}

void rocke_builder_word(rocke_builder* builder, const char* name, const char* word) {
  sticky(builder, [&] { builder->attribute(name, std::string(given(word, "word"))); });
}

rocke_value rocke_builder_op(rocke_builder* builder, const char* name, const rocke_value* operands,
                             size_t count, const char* type) {
  return sticky(builder, [&] {
    Op op = builder->take(given(name, "name"), builder->own(operands, count));
    const rocke::OpDef& declared = builder->target->target.declared(op.name);
    const auto stated = type ? std::optional(Type::parse(type)) : std::nullopt;
    op.results = builder->define(declared.result_types(op.operands, builder->kernel, stated));
    declared.check(op, builder->kernel);
    return builder->add(std::move(op));
  });
}

rocke_value rocke_builder_for(rocke_builder* builder, rocke_value start, rocke_value stop,
                              rocke_value step, const rocke_value* state, size_t count) {
  return sticky(builder, [&] {
    const rocke_value bounds[] = {start, stop, step};
    Values operands = builder->own(bounds, 3);
    for (const rocke_value item : builder->own(state, count)) operands.push_back(item);
    // The counter is of the step's type, so the arguments' types are those of the last operands.
    const Values arguments =
        builder->define(builder->kernel.types_of(std::span(operands).subspan(2)));
    builder->begin(builder->take("for", operands), arguments);
    return arguments[0];
  });
}

rocke_value rocke_builder_while(rocke_builder* builder, const rocke_value* state, size_t count) {
  return sticky(builder, [&] {
    if (count == 0) fail(ROCKE_ERROR_IR, "the state of a while starts with its condition, an i1");
    const Values operands = builder->own(state, count);
    const Values arguments = builder->define(builder->kernel.types_of(operands));
    builder->begin(builder->take("while", operands), arguments);
    return arguments[0];
  });
}

void rocke_builder_if(rocke_builder* builder, rocke_value condition) {
  sticky(builder, [&] { builder->begin(builder->take("if", builder->own(&condition, 1)), {}); });
}

void rocke_builder_else(rocke_builder* builder, const rocke_value* yielded, size_t count) {
  sticky(builder, [&] {
    auto& open = builder->open;
    if (open.empty() || open.back().name != "if" || open.back().regions.size() > 1) {
      fail(ROCKE_ERROR_IR, "else closes the first arm of a branch, and none is open");
    }
    builder->add(builder->take("yield", builder->own(yielded, count)));
    open.back().regions.emplace_back();
  });
}

rocke_value rocke_builder_end(rocke_builder* builder, const rocke_value* yielded, size_t count) {
  return sticky(builder, [&] {
    if (builder->open.empty()) fail(ROCKE_ERROR_IR, "no loop or branch is open");
    const Values values = builder->own(yielded, count);
    builder->add(builder->take("yield", values));
    Op op = std::move(builder->open.back());
    builder->open.pop_back();
    if (op.name == "if" && op.regions.size() == 1) {
      op.regions.push_back({{}, {builder->take("yield", {})}});
    }
    op.results = builder->define(builder->kernel.types_of(values));
    return builder->add(std::move(op));
  });
}

rocke_status rocke_builder_finish(rocke_builder* builder, rocke_kernel** kernel) {
  sticky(builder, [&] {
    if (!builder->open.empty()) fail(ROCKE_ERROR_IR, "a loop or a branch is still open");
    if (!builder->next.attributes.empty()) fail(ROCKE_ERROR_IR, "the last attributes have no op");
    rocke::require_none(builder->kernel, rocke::verify(builder->kernel, builder->target->target));
  });
  return rocke::guarded([&] {
    rocke_kernel*& result = rocke::result_at(kernel, "kernel");
    if (const rocke_status status = rocke_builder_status(builder)) {
      fail(status, rocke_builder_error(builder));
    }
    result = new rocke_kernel{builder->kernel};
  });
}
