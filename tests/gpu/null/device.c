// The devices, as the runtime, the driver and NVML describe them; errors; the counters' file.
#include "gpu.h"
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

__thread int device;
static __thread int last_error;
static _Atomic long contexts, handles, owner;
extern Counter __start_counters[], __stop_counters[];

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

// The machine's number for a visible device, or -1. CUDA_VISIBLE_DEVICES may hold numbers only.
static int installed_index(int index) {
  char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return index < INSTALLED_GPUS ? index : -1;
  for (char* end;; list = end + (*end == ',')) {
    long number = strtol(list, &end, 10);
    if (end == list || number < 0 || number >= INSTALLED_GPUS) return -1;
    if (!index--) return number;
  }
}

int visible_gpus(void) {
  int count = 0;
  while (installed_index(count) >= 0) count++;
  return count;
}

int fail(int error) { return last_error = error; }
void* handle(void) { return (void*)(++handles << 8); }
bool is_touched(int index) { return contexts >> index & 1; }
void touch(int index) {
  if (!contexts) owner = getpid();
  contexts |= 1L << index;
}

EXPORT long null_gpu_count(const char* name) {
  for (Counter* c = __start_counters; c < __stop_counters; c++)
    if (!strcmp(c->name, name)) return c->count;
  return -1;
}

__attribute__((destructor)) static void write_counters(void) {
  if (!getenv("NULL_GPU_OUT") || owner != getpid()) return;
  char path[4096];
  snprintf(path, sizeof path, "%s/%d.json", getenv("NULL_GPU_OUT"), getpid());
  FILE* file = fopen(path, "w");
  if (!file) return;
  fprintf(file, "{\"contexts\": [");
  for (int i = 0, n = 0; i < GPUS; i++)
    if (is_touched(i)) fprintf(file, "%s%d", n++ ? ", " : "", i);
  fprintf(file, "]");
  for (Counter* c = __start_counters; c < __stop_counters; c++)
    if (c->count) fprintf(file, ",\n \"%s\": %ld", c->name, c->count);
  fprintf(file, "}\n");
  fclose(file);
}

EXPORT void _exit(int status) {
  write_counters();
  for (;;) syscall(SYS_exit_group, status);
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

static int choose(int index) {
  if (index < 0 || index >= GPUS) return fail(cudaErrorInvalidDevice);
  touch(device = index);
  return 0;
}

static const char* explain(int error) {
  switch (error) {
    case 0: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorStreamCaptureUnsupported: return "not permitted while a stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "the capture met an earlier error";
    case cudaErrorCapturedEvent: return "the event was last recorded in a capturing stream";
    default: return "error of the null GPU";
  }
}
RETURNING(const char*, cudaGetErrorString, (int error), explain(error))
RETURNING(const char*, cudaGetErrorName, (int error), explain(error))

API(cudaGetLastError, (void), int error = last_error; last_error = 0; return error)
API(cudaPeekAtLastError, (void), return last_error)
API(cudaDriverGetVersion, (int* out), *out = 13000)
API(cudaRuntimeGetVersion, (int* out), *out = 13000)
API(cudaGetDeviceCount, (int* out), *out = GPUS)
API(cudaGetDevice, (int* out), *out = device)
API(cudaSetDevice, (int index), return choose(index))
API(cudaDeviceGetAttribute, (int* out, int which), *out = attribute(which))
API(cudaDeviceCanAccessPeer, (int* out), *out = 0)
API(cudaDeviceGetPCIBusId, (char* out, int size, int index), snprintf(out, size, "0000:%02x:00.0", installed_index(index)))
API(cudaDeviceGetStreamPriorityRange, (int* least, int* most), *least = 0, *most = -5)
API(cudaGetDeviceProperties, (struct cudaDeviceProp* out, int index),
    *out = (struct cudaDeviceProp){
        .name = NAME, .uuid.bytes = {1, installed_index(index)}, .pciBusID = installed_index(index),
        .major = 9, .totalGlobalMem = BYTES,
        .multiProcessorCount = 132, .warpSize = 32, .l2CacheSize = 50 << 20, .unifiedAddressing = 1,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10})
API(cudaGetDriverEntryPointByVersion, (const char* name, void** out, int version, long flags, int* status),
    *out = dlsym(RTLD_DEFAULT, name); if (status) *status = !*out)

// A context is its device's number plus one.
API(cuInit, (void), if (!GPUS) return cudaErrorNoDevice)
API(cuDriverGetVersion, (int* out), *out = setting("NULL_GPU_DRIVER", 13000))
API(cuDeviceGetCount, (int* out), *out = GPUS)
API(cuDeviceGet, (int* out, int index), *out = index; if (index >= GPUS) return cudaErrorInvalidDevice)
API(cuDeviceGetName, (char* out, int size), snprintf(out, size, NAME))
API(cuDeviceGetAttribute, (int* out, int which), *out = attribute(which))
API(cuDeviceTotalMem_v2, (size_t* out), *out = BYTES)
API(cuDevicePrimaryCtxRetain, (long* out, int index), touch(index), *out = index + 1)
API(cuDevicePrimaryCtxGetState, (int index, int* flags, int* active), *flags = 0, *active = is_touched(index))
API(cuCtxGetCurrent, (long* out), *out = is_touched(device) ? device + 1 : 0)
API(cuCtxSetCurrent, (long context), if (context) return choose(context - 1))
API(cuCtxGetDevice, (int* out), *out = device)
API(cuGetErrorString, (int error, const char** out), *out = explain(error))
API(cuGetErrorName, (int error, const char** out), *out = explain(error))
API(cuGetExportTable, (void), return cudaErrorNotSupported)
API(cuGetProcAddress_v2, (const char* name, void** out, int version, long flags, int* status),
    return cudaGetDriverEntryPointByVersion(name, out, version, flags, status))

// NVML's handle of a device is the same number. It sees this process's memory only.
API(nvmlInit_v2, (void))
API(nvmlInitWithFlags, (void))
API(nvmlInit, (void))
API(nvmlShutdown, (void))
API(nvmlSystemGetDriverVersion, (char* out, int size), snprintf(out, size, "580.0"))
API(nvmlSystemGetCudaDriverVersion_v2, (int* out), *out = 13000)
API(nvmlDeviceGetCount_v2, (int* out), *out = INSTALLED_GPUS)
API(nvmlDeviceGetHandleByIndex_v2, (int index, long* out), *out = index + 1)
API(nvmlDeviceGetHandleByPciBusId_v2, (const char* bus, long* out), *out = 1)
API(nvmlDeviceGetName, (long gpu, char* out, int size), snprintf(out, size, NAME))
API(nvmlDeviceGetMemoryInfo, (long gpu, size_t* out), out[0] = BYTES, out[2] = used_bytes(gpu - 1), out[1] = out[0] - out[2])
API(nvmlDeviceGetMemoryInfo_v2, (long gpu, size_t* out), out[1] = BYTES, out[2] = 0, out[4] = used_bytes(gpu - 1), out[3] = out[1] - out[4])
API(nvmlDeviceGetUtilizationRates, (long gpu, int* out), out[0] = out[1] = 50)
API(nvmlDeviceGetPowerUsage, (long gpu, int* out), *out = 300000)
API(nvmlDeviceGetTemperature, (long gpu, int sensor, int* out), *out = 40)
API(nvmlDeviceGetComputeRunningProcesses, (long gpu, int* count), *count = 0)
API(nvmlDeviceGetNvLinkRemoteDeviceType, (void), return 3)
API(nvmlDeviceGetNvLinkRemotePciInfo_v2, (void), return 3)
API(nvmlDeviceGetGpuFabricInfoV, (void), return 3)
