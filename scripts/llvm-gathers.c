// Preloaded into tests on AMD processors, so that lavapipe's LLVM takes the processor for a Skylake.
// Lavapipe reads buffers with gathers. Tuning for AMD, LLVM expands each into a branch for every lane,
// and kernels then take nearly twice as long to compile. Lavapipe itself chooses the vector extensions.
#include <stddef.h>

struct string_ref {
  const char *data;
  size_t length;
};

// llvm::sys::getHostCPUName()
struct string_ref host_cpu_name(void) __asm__("_ZN4llvm3sys14getHostCPUNameEv");

struct string_ref host_cpu_name(void) {
  static const char name[] = "skylake";
  return (struct string_ref){name, sizeof name - 1};
}
