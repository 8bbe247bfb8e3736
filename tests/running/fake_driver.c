/* A stand-in for libcuda.so.1 whose one card keeps its memory on the host. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidDevice = 101, kInvalidContext = 201 };
static void* current;

int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuGetErrorName(int status, const char** name) {
  return *name = status == kInvalidDevice ? "CUDA_ERROR_INVALID_DEVICE" : NULL, 0;
}

int cuDeviceGet(int* card, int index) { return *card = index, index ? kInvalidDevice : 0; }
int cuDeviceGetName(char* name, int size, int card) { return snprintf(name, size, "Fake"), card; }
int cuDeviceGetAttribute(int* value, int attribute, int card) {
  return *value = attribute == 75 ? 8 : 6, card;
}

int cuDevicePrimaryCtxRetain(void** context, int card) { return *context = &current, card; }
int cuCtxSetCurrent(void* context) { return current = context, 0; }
int cuCtxSynchronize(void) { return current == &current ? 0 : kInvalidContext; }

int cuMemAlloc_v2(void** address, size_t size) {
  return cuCtxSynchronize() || posix_memalign(address, 256, size);
}
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
