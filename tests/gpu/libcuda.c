// A stand-in for NVIDIA's driver, with two GPUs. It checks contexts, capture rules, bounds and grids.
// It computes nothing: device memory is only addresses, a download gives zeros, and its times are made up.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEVICES 2
#define PLAIN_SHARED (48 << 10)
#define MOST_ARGUMENTS 32

typedef struct Range { uintptr_t start; size_t size; CUcontext context; struct Range *next; } Range;
typedef struct Node { CUfunction kernel; CUdeviceptr arguments[MOST_ARGUMENTS]; double ms; struct Node *next; } Node;
struct CUctx_st { size_t used; };
struct CUfunc_st { CUcontext context; char name[256]; int arguments, threads, shared; };
struct CUgraph_st { Node *nodes; };
struct CUgraphExec_st { CUcontext context; Node *nodes; };
struct CUstream_st { CUcontext context; CUgraph capture; pthread_t capturer; int spoiled; double ms; CUstream next; };
struct CUevent_st { CUcontext context; int is_timed, is_recorded; double ms; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DEVICES];
static __thread CUcontext current;
static Range *device_ranges, *pinned_ranges;
static CUstream streams;
static int is_initialised, faults;
static uintptr_t next_address = 1ull << 48; // The host cannot read these addresses, and none is used twice.

static int setting(const char *name) { return atoi(getenv(name)); }
static int capability(void) { return setting("STAND_IN_CAPABILITY"); }
static size_t memory(void) { return (size_t)setting("STAND_IN_MEMORY_MIB") << 20; }
static int most_shared(void) { return (capability() >= 90 ? 227 : capability() == 80 ? 163 : 99) << 10; }
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
int stand_in_faults(void) { return faults; }

#define LOCKED __attribute__((cleanup(unlock))) int lock = pthread_mutex_lock(&mutex)
#define REQUIRE(condition, error, cause) \
    if (!(condition)) return faults++, fprintf(stderr, "libcuda: %s: %s\n", __func__, cause), CUDA_ERROR_##error
#define IN_CONTEXT LOCKED; REQUIRE(current, INVALID_CONTEXT, "this thread has no context")
#define OWN(handle) REQUIRE(handle && handle->context == current, INVALID_HANDLE, #handle " is not of this context")
#define IDLE(stream) OWN(stream); REQUIRE(!spoil(stream), STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing")
#define NO_CAPTURE(anywhere) REQUIRE(!spoil_all(anywhere), STREAM_CAPTURE_UNSUPPORTED, "a capture is under way")

static int spoil(CUstream stream) { return stream->capture ? stream->spoiled = 1 : 0; }

// A call that may wait for the whole device spoils any thread's capture. Others spoil only their own thread's.
static int spoil_all(int anywhere) {
    int found = 0;
    for (CUstream stream = streams; stream; stream = stream->next)
        if (anywhere || pthread_equal(stream->capturer, pthread_self())) found |= spoil(stream);
    return found;
}

static int holds(Range *range, uintptr_t start, size_t size) {
    for (; range; range = range->next)
        if (range->context == current && range->start <= start && start + size <= range->start + range->size) return 1;
    return 0;
}

static void add_range(Range **list, uintptr_t start, size_t size) {
    Range *range = malloc(sizeof *range);
    *range = (Range){start, size, current, *list};
    *list = range;
}

// The result is the size of the range, or 0 if there is none.
static size_t drop_range(Range **list, uintptr_t start) {
    while (*list && ((*list)->start != start || (*list)->context != current)) list = &(*list)->next;
    Range *range = *list;
    if (!range) return 0;
    size_t size = range->size;
    *list = range->next;
    free(range);
    return size;
}

// NVIDIA's bindings find every function through this one. cuda.h has added a suffix to some of the names below.
CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char suffixed[256];
    snprintf(suffixed, sizeof suffixed, "%s_v2", name);
    *found = version > setting("STAND_IN_VERSION") ? NULL : dlsym(self, suffixed) ?: dlsym(self, name);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "see standard error", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = setting("STAND_IN_VERSION"), CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { return is_initialised = 1, CUDA_SUCCESS; }

// Devices and contexts

CUresult cuDeviceGetCount(int *count) {
    REQUIRE(is_initialised, NOT_INITIALIZED, "cuInit was not called");
    return *count = DEVICES, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    REQUIRE(is_initialised, NOT_INITIALIZED, "cuInit was not called");
    REQUIRE(0 <= index && index < DEVICES, INVALID_DEVICE, "there is no such device");
    return *device = index, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    return snprintf(name, size, "Stand-in that computes nothing"), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    int parts[4] = {setting("STAND_IN_ID"), device};
    return memcpy(uuid, parts, sizeof parts), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = capability() >= 90 ? 132 : 108; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = most_shared(); break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = most_shared() + 1024; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; break;
    default: *value = 1;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return *context = &contexts[device], CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; return *device = current - contexts, CUDA_SUCCESS; }

// Memory

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    return *total = memory(), *free = memory() - current->used, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT; NO_CAPTURE(1);
    REQUIRE(size, INVALID_VALUE, "the size is 0");
    if (size > memory() - current->used) return CUDA_ERROR_OUT_OF_MEMORY;
    add_range(&device_ranges, *address = next_address, size);
    next_address += (size | 511) + 513;
    return current->used += size, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT; NO_CAPTURE(1);
    size_t size = drop_range(&device_ranges, address);
    REQUIRE(size, INVALID_VALUE, "this is no allocation");
    return current->used -= size, CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    IN_CONTEXT; NO_CAPTURE(1);
    if (!(*address = calloc(size, 1))) return CUDA_ERROR_OUT_OF_MEMORY;
    return add_range(&pinned_ranges, (uintptr_t)*address, size), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
    IN_CONTEXT; NO_CAPTURE(1);
    REQUIRE(drop_range(&pinned_ranges, (uintptr_t)address), INVALID_VALUE, "this is no allocation");
    return free(address), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    IN_CONTEXT; IDLE(stream);
    REQUIRE(holds(device_ranges, target, size), INVALID_VALUE, "the target is out of bounds");
    return stream->ms += size * 1e-7, CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT; IDLE(stream);
    REQUIRE(holds(device_ranges, source, size), INVALID_VALUE, "the source is out of bounds");
    REQUIRE(holds(device_ranges, target, size), INVALID_VALUE, "the target is out of bounds");
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT; IDLE(stream);
    REQUIRE(holds(device_ranges, source, size), INVALID_VALUE, "the source is out of bounds");
    REQUIRE(holds(pinned_ranges, (uintptr_t)target, size), INVALID_VALUE, "the target is not pinned");
    return memset(target, 0, size), stream->ms += size * 1e-7, CUDA_SUCCESS;
}

// Streams and events

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){.context = current, .next = streams};
    return streams = *stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { IN_CONTEXT; IDLE(stream); NO_CAPTURE(0); return CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    *event = malloc(sizeof **event);
    return **event = (struct CUevent_st){current, !(flags & CU_EVENT_DISABLE_TIMING)}, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT; OWN(event); IDLE(stream);
    return event->is_recorded = 1, event->ms = stream->ms, CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; OWN(event); NO_CAPTURE(0); return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; OWN(event); return free(event), CUDA_SUCCESS; }

CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    IN_CONTEXT; OWN(start); OWN(end);
    REQUIRE(start->is_timed && end->is_timed && start->is_recorded && end->is_recorded, INVALID_HANDLE, "no time");
    return *ms = end->ms - start->ms, CUDA_SUCCESS;
}

// Kernels. Each of Triton's modules has one, so the two share a handle.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT; NO_CAPTURE(0);
    const Elf64_Ehdr *header = image;
    int is_cuda_13 = header->e_ident[EI_ABIVERSION] >= 8;
    REQUIRE(!is_cuda_13 || setting("STAND_IN_VERSION") >= 13000, INVALID_IMAGE, "the code needs a later driver");
    REQUIRE((header->e_flags >> 8 * is_cuda_13 & 255) == capability(), NO_BINARY_FOR_GPU, "it is another GPU's code");
    CUfunction kernel = malloc(sizeof *kernel);
    *kernel = (struct CUfunc_st){.context = current, .shared = PLAIN_SHARED};
    const Elf64_Shdr *sections = image + header->e_shoff;
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (sscanf(image + sections[header->e_shstrndx].sh_offset + section->sh_name, ".nv.info.%255s", kernel->name) < 1)
            continue;
        // An attribute has a format, a kind and 16 bits. In format 4, those are the size of a value that follows.
        const unsigned char *at = image + section->sh_offset, *end = at + section->sh_size;
        for (; at < end; at += 4 + (at[0] == 4 ? at[2] | at[3] << 8 : 0)) {
            if (at[1] == 0x17) kernel->arguments++;
            if (at[1] == 0x10) memcpy(&kernel->threads, at + 4, 4);
        }
    }
    REQUIRE(kernel->arguments > 2 && kernel->arguments <= MOST_ARGUMENTS, INVALID_IMAGE, "its arguments are unknown");
    return *module = (CUmodule)kernel, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    *kernel = (CUfunction)module;
    REQUIRE(!strcmp((*kernel)->name, name), NOT_FOUND, "the module has no such kernel");
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { LOCKED; return ((CUfunction)module)->context = NULL, CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction kernel, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
    return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kernel->threads : 0, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
    REQUIRE(value <= most_shared(), INVALID_VALUE, "the GPU has less shared memory");
    return kernel->shared = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
    CUstream stream = config->hStream;
    IN_CONTEXT; OWN(kernel); OWN(stream);
    REQUIRE(config->gridDimX < 1u << 31 && config->gridDimY < 1 << 16 && config->gridDimZ < 1 << 16, INVALID_VALUE,
            "the grid is too large");
    REQUIRE(config->blockDimX == kernel->threads, INVALID_VALUE, "the kernel needs another number of threads");
    REQUIRE(config->sharedMemBytes <= kernel->shared, INVALID_VALUE, "the kernel may not take that much shared memory");
    if (!stream->capture) return CUDA_SUCCESS;  // Only a patch launches outside a graph, and nothing times it.
    Node *node = malloc(sizeof *node);
    double programs = (double)config->gridDimX * config->gridDimY * config->gridDimZ;
    *node = (Node){kernel, .ms = 2e-3 + 1e-5 * programs, .next = stream->capture->nodes};
    for (int at = 0; at < kernel->arguments; at++) node->arguments[at] = *(CUdeviceptr *)arguments[at];
    return stream->capture->nodes = node, CUDA_SUCCESS;
}

// Graphs

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT; IDLE(stream);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, NOT_SUPPORTED, "only the rules of one mode are checked");
    stream->capturer = pthread_self(), stream->spoiled = 0;
    return stream->capture = calloc(1, sizeof *stream->capture), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT; OWN(stream);
    REQUIRE(stream->capture && pthread_equal(stream->capturer, pthread_self()), STREAM_CAPTURE_WRONG_THREAD,
            "this thread began no capture");
    *graph = stream->capture, stream->capture = NULL;
    REQUIRE(!stream->spoiled, STREAM_CAPTURE_INVALIDATED, "the capture was spoiled");
    return CUDA_SUCCESS;
}

static void free_nodes(Node *node) {
    for (Node *next; node; node = next) next = node->next, free(node);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    *executable = malloc(sizeof **executable);
    **executable = (struct CUgraphExec_st){current, graph->nodes};
    return graph->nodes = NULL, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return free_nodes(graph->nodes), free(graph), CUDA_SUCCESS; }
CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) { IN_CONTEXT; OWN(executable); IDLE(stream); return 0; }

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    IN_CONTEXT; OWN(executable);
    return free_nodes(executable->nodes), free(executable), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT; OWN(executable); IDLE(stream);
    for (Node *node = executable->nodes; node; node = node->next) {
        OWN(node->kernel);
        // Every argument is a pointer. Triton adds the last two for scratch memory, which no kernel uses.
        for (int at = 0; at < node->kernel->arguments - 2; at++)
            REQUIRE(holds(device_ranges, node->arguments[at], 0), ILLEGAL_ADDRESS, node->kernel->name);
        stream->ms += node->ms;
    }
    return CUDA_SUCCESS;
}

// Triton's launcher links to these and does not call them here.
#define UNUSED(name) CUresult unused_##name(void) __asm__(#name); CUresult unused_##name(void) { abort(); }
UNUSED(cuCtxGetLimit) UNUSED(cuCtxSetLimit) UNUSED(cuPointerGetAttribute) UNUSED(cuPointerGetAttributes)
UNUSED(cuStreamIsCapturing)
