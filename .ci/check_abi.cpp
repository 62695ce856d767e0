// Compiles only if ort_api.hpp agrees with ONNX Runtime's own header: every slot's index, every
// field's offset, how each of their arguments and results is passed, and each element type.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../native/src/ort/api.hpp"
#include "../native/src/ort/elements.hpp"

namespace ours = opstage::ort;

// Whether our type may stand for theirs: an int for an enum, and void* for any pointer.
template <class Ours, class Theirs>
constexpr bool fits();

template <class Ours, class Theirs>
constexpr bool same_call = false;
template <class R, class... A, class S, class... B, bool Nothrow>
constexpr bool same_call<R(A...), S(B...) noexcept(Nothrow)> = [] {
  if constexpr (sizeof...(A) == sizeof...(B)) return fits<R, S>() && (fits<A, B>() && ...);
  return false;
}();

template <class Ours, class Theirs>
constexpr bool fits() {
  using A = std::remove_cv_t<Ours>;
  using B = std::remove_cv_t<Theirs>;
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    return std::is_void_v<std::remove_pointer_t<A>> ||
           fits<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  } else if constexpr (std::is_function_v<A>) {
    return same_call<A, B>;
  } else if constexpr (std::is_enum_v<B>) {
    return std::is_same_v<A, int> && sizeof(B) == sizeof(int);
  } else {
    return std::is_same_v<A, B> || (std::is_class_v<A> && std::is_class_v<B>);
  }
}

#define SLOT(index, name, result, arguments)                                        \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*), #name "'s index"); \
  static_assert(fits<decltype(ours::Api::name), decltype(OrtApi::name)>(), #name "'s type");
OPSTAGE_ORT_SLOTS(SLOT)

#define FIELD(type, name)                                                               \
  static_assert(offsetof(ours::type, name) == offsetof(type, name), #name "'s offset"); \
  static_assert(fits<decltype(ours::type::name), decltype(type::name)>(), #name "'s type")

static_assert(sizeof(ours::OrtApiBase) == sizeof(OrtApiBase));
FIELD(OrtApiBase, GetApi);
FIELD(OrtApiBase, GetVersionString);

static_assert(sizeof(ours::OrtAllocator) == sizeof(OrtAllocator));
FIELD(OrtAllocator, version);
FIELD(OrtAllocator, Alloc);
FIELD(OrtAllocator, Free);
FIELD(OrtAllocator, Info);
FIELD(OrtAllocator, Reserve);
FIELD(OrtAllocator, GetStats);
FIELD(OrtAllocator, AllocOnStream);

static_assert(sizeof(ours::OrtCustomOp) == sizeof(OrtCustomOp));
FIELD(OrtCustomOp, version);
FIELD(OrtCustomOp, CreateKernel);
FIELD(OrtCustomOp, GetName);
FIELD(OrtCustomOp, GetExecutionProviderType);
FIELD(OrtCustomOp, GetInputType);
FIELD(OrtCustomOp, GetInputTypeCount);
FIELD(OrtCustomOp, GetOutputType);
FIELD(OrtCustomOp, GetOutputTypeCount);
FIELD(OrtCustomOp, KernelCompute);
FIELD(OrtCustomOp, KernelDestroy);
FIELD(OrtCustomOp, GetInputCharacteristic);
FIELD(OrtCustomOp, GetOutputCharacteristic);
FIELD(OrtCustomOp, GetInputMemoryType);
FIELD(OrtCustomOp, GetVariadicInputMinArity);
FIELD(OrtCustomOp, GetVariadicInputHomogeneity);
FIELD(OrtCustomOp, GetVariadicOutputMinArity);
FIELD(OrtCustomOp, GetVariadicOutputHomogeneity);
FIELD(OrtCustomOp, CreateKernelV2);
FIELD(OrtCustomOp, KernelComputeV2);
FIELD(OrtCustomOp, InferOutputShapeFn);
FIELD(OrtCustomOp, GetStartVersion);
FIELD(OrtCustomOp, GetEndVersion);
FIELD(OrtCustomOp, GetMayInplace);
FIELD(OrtCustomOp, ReleaseMayInplace);
FIELD(OrtCustomOp, GetAliasMap);
FIELD(OrtCustomOp, ReleaseAliasMap);

static_assert(ours::kApiVersion == ORT_API_VERSION);
static_assert(ours::kTensor == ONNX_TYPE_TENSOR && ours::kSequence == ONNX_TYPE_SEQUENCE);
static_assert(ours::kMap == ONNX_TYPE_MAP && ours::kOptional == ONNX_TYPE_OPTIONAL);
static_assert(ours::kGpu == OrtMemoryInfoDeviceType_GPU);
static_assert(ours::kFail == ORT_FAIL && ours::kFatal == ORT_LOGGING_LEVEL_FATAL);

// Each element type's name, and its number in ONNX's TensorProto.
#define ELEMENT(name, onnx)                                                       \
  static_assert(ours::to_api(onnx) == ONNX_TENSOR_ELEMENT_DATA_TYPE_##name &&     \
                    ours::from_api(ONNX_TENSOR_ELEMENT_DATA_TYPE_##name) == onnx, \
                #name "'s number")
ELEMENT(FLOAT, 1);
ELEMENT(UINT8, 2);
ELEMENT(INT8, 3);
ELEMENT(UINT16, 4);
ELEMENT(INT16, 5);
ELEMENT(INT32, 6);
ELEMENT(INT64, 7);
ELEMENT(STRING, 8);
ELEMENT(BOOL, 9);
ELEMENT(FLOAT16, 10);
ELEMENT(DOUBLE, 11);
ELEMENT(UINT32, 12);
ELEMENT(UINT64, 13);
ELEMENT(COMPLEX64, 14);
ELEMENT(COMPLEX128, 15);
ELEMENT(BFLOAT16, 16);
ELEMENT(FLOAT8E4M3FN, 17);
ELEMENT(FLOAT8E4M3FNUZ, 18);
ELEMENT(FLOAT8E5M2, 19);
ELEMENT(FLOAT8E5M2FNUZ, 20);
ELEMENT(UINT4, 21);
ELEMENT(INT4, 22);
ELEMENT(FLOAT4E2M1, 23);
ELEMENT(UINT2, 25);
ELEMENT(INT2, 26);
// Later headers add FLOAT8E8M0 at the end of this one's list.
static_assert(ours::kFloat8E8m0.api == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 + 1);
