// A stand-in for NVIDIA's CUDA runtime, which refuses to start on the simulated driver. It forwards
// the calls that PyTorch makes for memory, copies, streams, events and graphs to the driver.
// A kernel launch succeeds and does nothing. With no driver it reports that, as the real one does.
//
// Each definition must agree with NVIDIA's header. The two libraries use the same error numbers.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { MOST_DEVICES = 16 };

static __thread int current_device;
static __thread cudaError_t last_error;

static void *find(const char *name) {
    static void *_Atomic driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, name) : NULL;
}

static cudaError_t noted(int status) {
    if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
    return status;
}

// `name` is expanded first, since the header renames most calls to a later version.
#define TEXT(name) #name
#define DRIVER(name, ...) ({                                             \
    __typeof__(name) *call = find(TEXT(name));                           \
    noted(call ? (int)call(__VA_ARGS__) : cudaErrorInsufficientDriver);  \
})
#define IN_CONTEXT(...) (enter() ?: DRIVER(__VA_ARGS__))

static cudaError_t primary_context(CUcontext *context, int device) {
    static CUcontext _Atomic retained[MOST_DEVICES];
    if (device < 0 || device >= MOST_DEVICES) return noted(cudaErrorInvalidDevice);
    if ((*context = retained[device])) return cudaSuccess;
    cudaError_t status = DRIVER(cuInit, 0) ?: DRIVER(cuDevicePrimaryCtxRetain, context, device);
    retained[device] = *context;
    return status;
}

static cudaError_t enter(void) {
    CUcontext context;
    return primary_context(&context, current_device) ?: DRIVER(cuCtxSetCurrent, context);
}

// Errors and versions.

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) {
    __typeof__(cuGetErrorName) *call = find("cuGetErrorName");
    const char *name = NULL;
    if (call) call((CUresult)error, &name);
    return name ?: "an error of the stand-in for the CUDA runtime";
}

const char *cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaDriverGetVersion(int *version) {
    *version = 0;
    return find("cuInit") ? DRIVER(cuDriverGetVersion, version) : cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

static CUresult not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

// PyTorch insists on a long list of functions, most of which it never calls.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
        unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    char later[256];
    snprintf(later, sizeof later, "%s_v2", name);
    *function = find(name) ?: find(later) ?: (void *)not_supported;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// Devices.

cudaError_t cudaGetDeviceCount(int *count) { return DRIVER(cuInit, 0) ?: DRIVER(cuDeviceGetCount, count); }

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return enter();
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    return DRIVER(cuDeviceGetAttribute, value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *it, int device) {
    *it = (struct cudaDeviceProp){
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .sharedMemPerBlock = 48 << 10,
    };
    return DRIVER(cuInit, 0)
        ?: DRIVER(cuDeviceGetName, it->name, sizeof it->name, device)
        ?: DRIVER(cuDeviceTotalMem, &it->totalGlobalMem, device)
        ?: cudaDeviceGetAttribute(&it->major, cudaDevAttrComputeCapabilityMajor, device)
        ?: cudaDeviceGetAttribute(&it->multiProcessorCount, cudaDevAttrMultiProcessorCount, device)
        ?: cudaDeviceGetAttribute(&it->warpSize, cudaDevAttrWarpSize, device)
        ?: cudaDeviceGetAttribute(&it->maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock, device)
        ?: cudaDeviceGetAttribute(&it->pciBusID, cudaDevAttrPciBusId, device);
}

cudaError_t cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize); }

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return DRIVER(cuDeviceCanAccessPeer, can, device, peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    CUcontext context;
    return primary_context(&context, peer) ?: IN_CONTEXT(cuCtxEnablePeerAccess, context, flags);
}

// Memory.

cudaError_t cudaMalloc(void **memory, size_t size) { return IN_CONTEXT(cuMemAlloc, (CUdeviceptr *)memory, size); }

cudaError_t cudaFree(void *memory) {
    return memory ? cudaDeviceSynchronize() ?: DRIVER(cuMemFree, (CUdeviceptr)memory) : enter();
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    return IN_CONTEXT(cuMemHostAlloc, memory, size, flags);
}

cudaError_t cudaFreeHost(void *memory) { return cudaDeviceSynchronize() ?: DRIVER(cuMemFreeHost, memory); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return IN_CONTEXT(cuMemGetInfo, free, total); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return IN_CONTEXT(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
        cudaStream_t stream) {
    CUcontext target, source;
    return primary_context(&target, to_device) ?: primary_context(&source, from_device)
        ?: IN_CONTEXT(cuMemcpyPeerAsync, (CUdeviceptr)to, target, (CUdeviceptr)from, source, size, stream);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
    return IN_CONTEXT(cuMemsetD8Async, (CUdeviceptr)to, byte, size, stream);
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return IN_CONTEXT(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return IN_CONTEXT(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return IN_CONTEXT(cuStreamSynchronize, stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return IN_CONTEXT(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return IN_CONTEXT(cuEventCreate, event, flags); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return IN_CONTEXT(cuEventRecord, event, stream); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return flags ? noted(cudaErrorNotSupported) : cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return IN_CONTEXT(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return IN_CONTEXT(cuEventSynchronize, event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return IN_CONTEXT(cuEventDestroy, event); }

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return DRIVER(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *)mode);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return IN_CONTEXT(cuStreamBeginCapture, stream, (CUstreamCaptureMode)mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return IN_CONTEXT(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return IN_CONTEXT(cuStreamIsCapturing, stream, (CUstreamCaptureStatus *)status);
}

// The form that the simulated driver has, which today's header no longer declares.
CUresult cuStreamGetCaptureInfo_v2(CUstream, enum cudaStreamCaptureStatus *, unsigned long long *, cudaGraph_t *,
    const cudaGraphNode_t **, size_t *);

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
        cudaGraph_t *graph, const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges, size_t *count) {
    if (graph) *graph = NULL;
    if (count) *count = 0;
    return IN_CONTEXT(cuStreamGetCaptureInfo_v2, stream, status, id, NULL, NULL, NULL);
}

// A simulated graph has no nodes. PyTorch asks only so that it can warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;
    return nodes ? noted(cudaErrorNotSupported) : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return IN_CONTEXT(cuGraphInstantiateWithFlags, executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return IN_CONTEXT(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return IN_CONTEXT(cuGraphDestroy, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return IN_CONTEXT(cuGraphExecDestroy, executable); }

// Kernels. Code from NVIDIA's compiler calls these, and none reads what they leave unset.

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
int __cudaGetKernel() { return 0; }
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
int __cudaLaunchKernel() { return 0; }
