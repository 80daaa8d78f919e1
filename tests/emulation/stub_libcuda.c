// A CUDA driver that accepts every module and launch, and runs nothing.
#include <stdint.h>

#define SUCCEEDS(name) \
  int name() { return 0; }

SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)

int cuStreamIsCapturing(void* stream, int* status) { return *status = 0, 0; }

int cuCtxGetCurrent(uintptr_t* context) { return *context = 1, 0; }

int cuPointerGetAttribute(uint64_t* on_device, int attribute, uint64_t address) {
  return *on_device = address, 0;
}

// What Triton reads of these two is the most shared memory, and the most threads, of a block.
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 227 * 1024, 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) { return *value = 1024, 0; }
