// Preloaded into tests on AMD processors, so that lavapipe's LLVM compiles their kernels sooner.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

struct string_ref {
  const char *data;
  size_t length;
};

// Lavapipe reads buffers with gathers. Tuning for AMD, LLVM expands each into a branch for every lane, and kernels
// then take nearly twice as long to compile. So llvm::sys::getHostCPUName() names a Skylake. Lavapipe itself chooses
// the vector extensions.
struct string_ref host_cpu_name(void) __asm__("_ZN4llvm3sys14getHostCPUNameEv");

struct string_ref host_cpu_name(void) {
  static const char name[] = "skylake";
  return (struct string_ref){name, sizeof name - 1};
}

// LLVM's own is empty. Lavapipe calls it once as it starts, and clang, which inherits the preload, never does.
// Combining instructions takes a fifth of a compilation. Leaving that out has not been tried with AVX-512.
void LLVMLinkInMCJIT(void) {
  Dl_info lavapipe;
  if (__builtin_cpu_supports("avx512f") || !dladdr(__builtin_return_address(0), &lavapipe)) return;
  void (*parse)(int, const char **, const char *) =
      dlsym(dlopen(lavapipe.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "LLVMParseCommandLineOptions");
  if (parse) parse(2, (const char *[]){"lavapipe", "-combiner-disabled"}, "");
}
