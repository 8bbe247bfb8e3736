/* A stand-in for libcuda.so.1 whose one card keeps its memory on the host. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kOutOfMemory = 2, kInvalidDevice = 101, kInvalidContext = 201 };
static const size_t kCardBytes = (size_t)1 << 34;
static int primary;
static _Thread_local void *current, *pushed_over;

int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuGetErrorName(int status, const char** name) {
  return *name = status == kInvalidDevice ? "CUDA_ERROR_INVALID_DEVICE" : NULL, 0;
}

int cuDeviceGet(int* card, int index) { return *card = index, index ? kInvalidDevice : 0; }
int cuDeviceGetName(char* name, int size, int card) { return snprintf(name, size, "Fake"), card; }
int cuDeviceGetAttribute(int* value, int attribute, int card) {
  const char* given = getenv("FAKE_CAPABILITY");
  const int capability = given ? atoi(given) : 86;
  return *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : 4, card;
}

int cuDevicePrimaryCtxRetain(void** context, int card) { return *context = &primary, card; }
int cuCtxSetCurrent(void* context) { return current = context, 0; }
int cuCtxPushCurrent_v2(void* context) { return pushed_over = current, current = context, 0; }
int cuCtxPopCurrent_v2(void** context) { return *context = current, current = pushed_over, 0; }
int cuCtxSynchronize(void) { return current == &primary ? 0 : kInvalidContext; }
int cuStreamSynchronize(void* stream) { return stream ? kInvalidContext : cuCtxSynchronize(); }

int cuMemAlloc_v2(void** address, size_t size) {
  if (size > kCardBytes || posix_memalign(address, 256, size)) return kOutOfMemory;
  return memset(*address, 0xA5, size), cuCtxSynchronize();
}
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemsetD8_v2(void* to, unsigned char byte, size_t size) { return memset(to, byte, size), 0; }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoD_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
