"""Prints a kernel as HIP C++.

No op is spelt a second time here. Its LLVM template is expanded, and each instruction of that is
translated, so a new arch's or a plugin's ops need nothing more.
"""

from rocke_backend_amdgpu._source._kernel import hip_source

__all__ = ["hip_source"]
