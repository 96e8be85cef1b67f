"""AMD's own builds of LLVM, as a compiler plugin. It drives a `libLLVM` as comgr drives its own."""

import contextlib
import ctypes
import functools
import types
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

from attrs import frozen

from rocke import CompileError
from rocke.plugin import Compiler, hookimpl
from rocke_backend_amdgpu._dialect import TRIPLE
from rocke_backend_amdgpu._link import link
from rocke_backend_amdgpu._negation import with_scalar_negations
from rocke_backend_amdgpu._toolchain import serving

AGGRESSIVE, PIC, DEFAULT_MODEL = 3, 2, 0
ASSEMBLY, OBJECT = 0, 1


@functools.cache
def library(path):
    llvm = ctypes.CDLL(path)
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
        getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
    return llvm


@frozen
class AmdLlvm:
    path: str
    processor: str

    def call(self, name, *arguments, gives=c_void_p):
        function = library(self.path)[f"LLVM{name}"]
        function.restype = gives
        result = function(*arguments)
        return c_void_p(result) if gives is c_void_p else result

    @property
    def llvm_major(self):
        self.call("GetVersion", byref(major := c_uint()), None, None)
        return major.value

    @property
    def identity(self):
        return f"AMD's LLVM {self.llvm_major}, {self.path}"

    def translate(self, llvm_ir, assembly):
        call, triple = self.call, TRIPLE.encode()
        module, target, output, message = c_void_p(), c_void_p(), c_void_p(), c_char_p()

        def require(name, *arguments):
            if call(name, *arguments, gives=c_int):
                raise CompileError(message.value.decode())

        with contextlib.ExitStack() as stack:

            def own(create, dispose, *arguments):
                stack.callback(call, dispose, handle := call(create, *arguments))
                return handle

            def parse(text):
                context, size = own("ContextCreate", "ContextDispose"), c_size_t(len(text))
                source = call("CreateMemoryBufferWithMemoryRangeCopy", text, size, b"")
                require("ParseIRInContext", context, source, byref(module), byref(message))

            parse(llvm_ir.encode())
            require("GetTargetFromTriple", triple, byref(target), byref(message))
            settings = (triple, self.processor.encode(), b"", AGGRESSIVE, PIC, DEFAULT_MODEL)
            machine = own("CreateTargetMachine", "DisposeTargetMachine", target, *settings)
            options = own("CreatePassBuilderOptions", "DisposePassBuilderOptions")
            call("PassBuilderOptionsSetSLPVectorization", options, 1)
            assert not call("RunPasses", module, b"default<O3>", machine, options)
            optimized = ctypes.string_at(own("PrintModuleToString", "DisposeMessage", module))
            parse(with_scalar_negations(optimized.decode()).encode())
            kind, results = ASSEMBLY if assembly else OBJECT, (byref(message), byref(output))
            require("TargetMachineEmitToMemoryBuffer", machine, module, kind, *results)
            stack.callback(call, "DisposeMemoryBuffer", output)
            size = call("GetBufferSize", output, gives=c_size_t)
            code = ctypes.string_at(call("GetBufferStart", output), size)
        return code if assembly else link(code)


def plugin(path):
    """Its compiler comes before all others."""

    def open(target):
        return serving(target, AmdLlvm(path, target.processor))

    compiler = Compiler(name="amd-llvm", backend="amdgpu", priority=9, open=open)
    return types.SimpleNamespace(rocke_compilers=hookimpl(lambda: [compiler]))
