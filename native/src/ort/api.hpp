// The part of ONNX Runtime's C interface that the core uses. Its wheel has no headers, and its
// table of functions only grows at the end, so each is found by its index. Enums are given as int.
#pragma once

#include <cstddef>
#include <cstdint>

#define OPSTAGE_ORT_SLOTS(X)                                                                      \
  X(0, CreateStatus, OrtStatus*, (int, const char*))                                              \
  X(1, GetErrorCode, int, (const OrtStatus*))                                                     \
  X(2, GetErrorMessage, const char*, (const OrtStatus*))                                          \
  X(9, Run, OrtStatus*,                                                                           \
    (OrtSession*, const OrtRunOptions*, const char* const*, const OrtValue* const*, size_t,       \
     const char* const*, size_t, OrtValue**))                                                     \
  X(10, CreateSessionOptions, OrtStatus*, (OrtSessionOptions**))                                  \
  X(11, SetOptimizedModelFilePath, OrtStatus*, (OrtSessionOptions*, const char*))                 \
  X(17, DisableMemPattern, OrtStatus*, (OrtSessionOptions*))                                      \
  X(19, DisableCpuMemArena, OrtStatus*, (OrtSessionOptions*))                                     \
  X(22, SetSessionLogSeverityLevel, OrtStatus*, (OrtSessionOptions*, int))                        \
  X(23, SetSessionGraphOptimizationLevel, OrtStatus*, (OrtSessionOptions*, int))                  \
  X(24, SetIntraOpNumThreads, OrtStatus*, (OrtSessionOptions*, int))                              \
  X(26, CreateCustomOpDomain, OrtStatus*, (const char*, OrtCustomOpDomain**))                     \
  X(27, CustomOpDomain_Add, OrtStatus*, (OrtCustomOpDomain*, const OrtCustomOp*))                 \
  X(28, AddCustomOpDomain, OrtStatus*, (OrtSessionOptions*, OrtCustomOpDomain*))                  \
  X(30, SessionGetInputCount, OrtStatus*, (const OrtSession*, size_t*))                           \
  X(31, SessionGetOutputCount, OrtStatus*, (const OrtSession*, size_t*))                          \
  X(32, SessionGetOverridableInitializerCount, OrtStatus*, (const OrtSession*, size_t*))          \
  X(33, SessionGetInputTypeInfo, OrtStatus*, (const OrtSession*, size_t, OrtTypeInfo**))          \
  X(34, SessionGetOutputTypeInfo, OrtStatus*, (const OrtSession*, size_t, OrtTypeInfo**))         \
  X(35, SessionGetOverridableInitializerTypeInfo, OrtStatus*,                                     \
    (const OrtSession*, size_t, OrtTypeInfo**))                                                   \
  X(36, SessionGetInputName, OrtStatus*, (const OrtSession*, size_t, OrtAllocator*, char**))      \
  X(37, SessionGetOutputName, OrtStatus*, (const OrtSession*, size_t, OrtAllocator*, char**))     \
  X(38, SessionGetOverridableInitializerName, OrtStatus*,                                         \
    (const OrtSession*, size_t, OrtAllocator*, char**))                                           \
  X(39, CreateRunOptions, OrtStatus*, (OrtRunOptions**))                                          \
  X(46, RunOptionsSetTerminate, OrtStatus*, (OrtRunOptions*))                                     \
  X(47, RunOptionsUnsetTerminate, OrtStatus*, (OrtRunOptions*))                                   \
  X(48, CreateTensorAsOrtValue, OrtStatus*,                                                       \
    (OrtAllocator*, const int64_t*, size_t, int, OrtValue**))                                     \
  X(49, CreateTensorWithDataAsOrtValue, OrtStatus*,                                               \
    (const OrtMemoryInfo*, void*, size_t, const int64_t*, size_t, int, OrtValue**))               \
  X(51, GetTensorMutableData, OrtStatus*, (OrtValue*, void**))                                    \
  X(53, GetStringTensorDataLength, OrtStatus*, (const OrtValue*, size_t*))                        \
  X(54, GetStringTensorContent, OrtStatus*, (const OrtValue*, void*, size_t, size_t*, size_t))    \
  X(55, CastTypeInfoToTensorInfo, OrtStatus*,                                                     \
    (const OrtTypeInfo*, const OrtTensorTypeAndShapeInfo**))                                      \
  X(56, GetOnnxTypeFromTypeInfo, OrtStatus*, (const OrtTypeInfo*, int*))                          \
  X(57, CreateTensorTypeAndShapeInfo, OrtStatus*, (OrtTensorTypeAndShapeInfo**))                  \
  X(58, SetTensorElementType, OrtStatus*, (OrtTensorTypeAndShapeInfo*, int))                      \
  X(59, SetDimensions, OrtStatus*, (OrtTensorTypeAndShapeInfo*, const int64_t*, size_t))          \
  X(60, GetTensorElementType, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, int*))               \
  X(61, GetDimensionsCount, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, size_t*))              \
  X(62, GetDimensions, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, int64_t*, size_t))          \
  X(63, GetSymbolicDimensions, OrtStatus*,                                                        \
    (const OrtTensorTypeAndShapeInfo*, const char**, size_t))                                     \
  X(67, GetValueType, OrtStatus*, (const OrtValue*, int*))                                        \
  X(68, CreateMemoryInfo, OrtStatus*, (const char*, int, int, int, OrtMemoryInfo**))              \
  X(69, CreateCpuMemoryInfo, OrtStatus*, (int, int, OrtMemoryInfo**))                             \
  X(76, AllocatorFree, OrtStatus*, (OrtAllocator*, void*))                                        \
  X(78, GetAllocatorWithDefaultOptions, OrtStatus*, (OrtAllocator**))                             \
  X(80, GetValue, OrtStatus*, (const OrtValue*, int, OrtAllocator*, OrtValue**))                  \
  X(81, GetValueCount, OrtStatus*, (const OrtValue*, size_t*))                                    \
  X(82, CreateValue, OrtStatus*, (const OrtValue* const*, size_t, int, OrtValue**))               \
  X(85, KernelInfoGetAttribute_float, OrtStatus*, (const OrtKernelInfo*, const char*, float*))    \
  X(86, KernelInfoGetAttribute_int64, OrtStatus*, (const OrtKernelInfo*, const char*, int64_t*))  \
  X(87, KernelInfoGetAttribute_string, OrtStatus*,                                                \
    (const OrtKernelInfo*, const char*, char*, size_t*))                                          \
  X(88, KernelContext_GetInputCount, OrtStatus*, (const OrtKernelContext*, size_t*))              \
  X(89, KernelContext_GetOutputCount, OrtStatus*, (const OrtKernelContext*, size_t*))             \
  X(90, KernelContext_GetInput, OrtStatus*, (const OrtKernelContext*, size_t, const OrtValue**))  \
  X(91, KernelContext_GetOutput, OrtStatus*,                                                      \
    (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**))                              \
  X(92, ReleaseEnv, void, (OrtEnv*))                                                              \
  X(93, ReleaseStatus, void, (OrtStatus*))                                                        \
  X(95, ReleaseSession, void, (OrtSession*))                                                      \
  X(96, ReleaseValue, void, (OrtValue*))                                                          \
  X(97, ReleaseRunOptions, void, (OrtRunOptions*))                                                \
  X(98, ReleaseTypeInfo, void, (OrtTypeInfo*))                                                    \
  X(99, ReleaseTensorTypeAndShapeInfo, void, (OrtTensorTypeAndShapeInfo*))                        \
  X(100, ReleaseSessionOptions, void, (OrtSessionOptions*))                                       \
  X(101, ReleaseCustomOpDomain, void, (OrtCustomOpDomain*))                                       \
  X(103, CastTypeInfoToMapTypeInfo, OrtStatus*, (const OrtTypeInfo*, const OrtMapTypeInfo**))     \
  X(104, CastTypeInfoToSequenceTypeInfo, OrtStatus*,                                              \
    (const OrtTypeInfo*, const OrtSequenceTypeInfo**))                                            \
  X(105, GetMapKeyType, OrtStatus*, (const OrtMapTypeInfo*, int*))                                \
  X(106, GetMapValueType, OrtStatus*, (const OrtMapTypeInfo*, OrtTypeInfo**))                     \
  X(107, GetSequenceElementType, OrtStatus*, (const OrtSequenceTypeInfo*, OrtTypeInfo**))         \
  X(111, SessionGetModelMetadata, OrtStatus*, (const OrtSession*, OrtModelMetadata**))            \
  X(112, ModelMetadataGetProducerName, OrtStatus*,                                                \
    (const OrtModelMetadata*, OrtAllocator*, char**))                                             \
  X(113, ModelMetadataGetGraphName, OrtStatus*, (const OrtModelMetadata*, OrtAllocator*, char**)) \
  X(114, ModelMetadataGetDomain, OrtStatus*, (const OrtModelMetadata*, OrtAllocator*, char**))    \
  X(115, ModelMetadataGetDescription, OrtStatus*,                                                 \
    (const OrtModelMetadata*, OrtAllocator*, char**))                                             \
  X(116, ModelMetadataLookupCustomMetadataMap, OrtStatus*,                                        \
    (const OrtModelMetadata*, OrtAllocator*, const char*, char**))                                \
  X(117, ModelMetadataGetVersion, OrtStatus*, (const OrtModelMetadata*, int64_t*))                \
  X(118, ReleaseModelMetadata, void, (OrtModelMetadata*))                                         \
  X(119, CreateEnvWithGlobalThreadPools, OrtStatus*,                                              \
    (int, const char*, const OrtThreadingOptions*, OrtEnv**))                                     \
  X(120, DisablePerSessionThreads, OrtStatus*, (OrtSessionOptions*))                              \
  X(121, CreateThreadingOptions, OrtStatus*, (OrtThreadingOptions**))                             \
  X(122, ReleaseThreadingOptions, void, (OrtThreadingOptions*))                                   \
  X(123, ModelMetadataGetCustomMetadataMapKeys, OrtStatus*,                                       \
    (const OrtModelMetadata*, OrtAllocator*, char***, int64_t*))                                  \
  X(125, GetAvailableProviders, OrtStatus*, (char***, int*))                                      \
  X(126, ReleaseAvailableProviders, OrtStatus*, (char**, int))                                    \
  X(130, AddSessionConfigEntry, OrtStatus*, (OrtSessionOptions*, const char*, const char*))       \
  X(133, RunWithBinding, OrtStatus*, (OrtSession*, const OrtRunOptions*, const OrtIoBinding*))    \
  X(134, CreateIoBinding, OrtStatus*, (OrtSession*, OrtIoBinding**))                              \
  X(135, ReleaseIoBinding, void, (OrtIoBinding*))                                                 \
  X(136, BindInput, OrtStatus*, (OrtIoBinding*, const char*, const OrtValue*))                    \
  X(138, BindOutputToDevice, OrtStatus*, (OrtIoBinding*, const char*, const OrtMemoryInfo*))      \
  X(140, GetBoundOutputValues, OrtStatus*,                                                        \
    (const OrtIoBinding*, OrtAllocator*, OrtValue***, size_t*))                                   \
  X(147, SetGlobalIntraOpNumThreads, OrtStatus*, (OrtThreadingOptions*, int))                     \
  X(148, SetGlobalInterOpNumThreads, OrtStatus*, (OrtThreadingOptions*, int))                     \
  X(149, SetGlobalSpinControl, OrtStatus*, (OrtThreadingOptions*, int))                           \
  X(150, AddInitializer, OrtStatus*, (OrtSessionOptions*, const char*, const OrtValue*))          \
  X(158, ModelMetadataGetGraphDescription, OrtStatus*,                                            \
    (const OrtModelMetadata*, OrtAllocator*, char**))                                             \
  X(166, CreatePrepackedWeightsContainer, OrtStatus*, (OrtPrepackedWeightsContainer**))           \
  X(167, ReleasePrepackedWeightsContainer, void, (OrtPrepackedWeightsContainer*))                 \
  X(168, CreateSessionWithPrepackedWeightsContainer, OrtStatus*,                                  \
    (const OrtEnv*, const char*, const OrtSessionOptions*, OrtPrepackedWeightsContainer*,         \
     OrtSession**))                                                                               \
  X(169, CreateSessionFromArrayWithPrepackedWeightsContainer, OrtStatus*,                         \
    (const OrtEnv*, const void*, size_t, const OrtSessionOptions*, OrtPrepackedWeightsContainer*, \
     OrtSession**))                                                                               \
  X(176, RegisterAllocator, OrtStatus*, (OrtEnv*, OrtAllocator*))                                 \
  X(192, HasValue, OrtStatus*, (const OrtValue*, int*))                                           \
  X(196, SessionOptionsSetCustomCreateThreadFn, OrtStatus*, (OrtSessionOptions*, CreateThread))   \
  X(197, SessionOptionsSetCustomThreadCreationOptions, OrtStatus*, (OrtSessionOptions*, void*))   \
  X(198, SessionOptionsSetCustomJoinThreadFn, OrtStatus*, (OrtSessionOptions*, JoinThread))       \
  X(199, SetGlobalCustomCreateThreadFn, OrtStatus*, (OrtThreadingOptions*, CreateThread))         \
  X(200, SetGlobalCustomThreadCreationOptions, OrtStatus*, (OrtThreadingOptions*, void*))         \
  X(201, SetGlobalCustomJoinThreadFn, OrtStatus*, (OrtThreadingOptions*, JoinThread))             \
  X(204, SessionOptionsAppendExecutionProvider_CUDA_V2, OrtStatus*,                               \
    (OrtSessionOptions*, const OrtCUDAProviderOptionsV2*))                                        \
  X(205, CreateCUDAProviderOptions, OrtStatus*, (OrtCUDAProviderOptionsV2**))                     \
  X(206, UpdateCUDAProviderOptions, OrtStatus*,                                                   \
    (OrtCUDAProviderOptionsV2*, const char* const*, const char* const*, size_t))                  \
  X(208, ReleaseCUDAProviderOptions, void, (OrtCUDAProviderOptionsV2*))                           \
  X(210, AddExternalInitializers, OrtStatus*,                                                     \
    (OrtSessionOptions*, const char* const*, const OrtValue* const*, size_t))                     \
  X(216, SessionOptionsAppendExecutionProvider, OrtStatus*,                                       \
    (OrtSessionOptions*, const char*, const char* const*, const char* const*, size_t))            \
  X(225, MemoryInfoGetDeviceType, void, (const OrtMemoryInfo*, int*))                             \
  X(250, CastTypeInfoToOptionalTypeInfo, OrtStatus*,                                              \
    (const OrtTypeInfo*, const OrtOptionalTypeInfo**))                                            \
  X(251, GetOptionalContainedTypeInfo, OrtStatus*, (const OrtOptionalTypeInfo*, OrtTypeInfo**))   \
  X(252, GetResizedStringTensorElementBuffer, OrtStatus*, (OrtValue*, size_t, size_t, char**))    \
  X(254, GetBuildInfoString, const char*, ())                                                     \
  X(263, UpdateCUDAProviderOptionsWithValue, OrtStatus*,                                          \
    (OrtCUDAProviderOptionsV2*, const char*, void*))                                              \
  X(268, ShapeInferContext_GetInputTypeShape, OrtStatus*,                                         \
    (const OrtShapeInferContext*, size_t, OrtTensorTypeAndShapeInfo**))                           \
  X(270, ShapeInferContext_SetOutputTypeShape, OrtStatus*,                                        \
    (const OrtShapeInferContext*, size_t, const OrtTensorTypeAndShapeInfo*))                      \
  X(271, SetSymbolicDimensions, OrtStatus*, (OrtTensorTypeAndShapeInfo*, const char**, size_t))   \
  X(274, KernelContext_ParallelFor, OrtStatus*,                                                   \
    (const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))                    \
  X(381, SessionGetMemoryInfoForOutputs, OrtStatus*,                                              \
    (const OrtSession*, const OrtMemoryInfo**, size_t))                                           \
  X(390, TensorTypeAndShape_HasShape, bool, (const OrtTensorTypeAndShapeInfo*))                   \
  X(414, GetTensorElementTypeAndShapeDataReference, OrtStatus*,                                   \
    (const OrtValue*, int*, const int64_t**, size_t*))

namespace opstage::ort {

inline constexpr uint32_t kApiVersion = 24;
inline constexpr int kTensor = 1, kSequence = 2, kMap = 3, kOptional = 6;  // ONNXType
inline constexpr int kGpu = 1;    // OrtMemoryInfoDeviceType
inline constexpr int kFail = 1;   // OrtErrorCode
inline constexpr int kFatal = 4;  // OrtLoggingLevel

struct OrtCUDAProviderOptionsV2;
struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtIoBinding;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMapTypeInfo;
struct OrtMemoryInfo;
struct OrtModelMetadata;
struct OrtOptionalTypeInfo;
struct OrtPrepackedWeightsContainer;
struct OrtRunOptions;
struct OrtSequenceTypeInfo;
struct OrtSession;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtThreadingOptions;
struct OrtTypeInfo;
struct OrtValue;

using CreateThread = const void* (*)(void* options, void (*work)(void*), void* argument);
using JoinThread = void (*)(const void* thread);

struct OrtApiBase {
  const void* (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

struct OrtAllocator {
  uint32_t version;
  void* (*Alloc)(OrtAllocator*, size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
  void* (*Reserve)(OrtAllocator*, size_t);
  void* GetStats;
  void* AllocOnStream;
};

struct OrtCustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  int (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  int (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  void* GetVariadicInputMinArity;
  void* GetVariadicInputHomogeneity;
  void* GetVariadicOutputMinArity;
  void* GetVariadicOutputHomogeneity;
  OrtStatus* (*CreateKernelV2)(const OrtCustomOp*, const void*, const void*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const OrtCustomOp*);
  int (*GetEndVersion)(const OrtCustomOp*);
  void* GetMayInplace;
  void* ReleaseMayInplace;
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

struct Api {
#define OPSTAGE_DECLARE(index, name, result, arguments) result(*name) arguments;
  OPSTAGE_ORT_SLOTS(OPSTAGE_DECLARE)
#undef OPSTAGE_DECLARE
};

}  // namespace opstage::ort
