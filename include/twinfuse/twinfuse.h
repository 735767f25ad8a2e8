/* The C interface: valid C99, and stable as a binary interface. docs/c.md shows its use.
 *
 * A struct whose first member is `size` may grow at its end. Start it from its _INIT macro, which sets the
 * size and the defaults; a program then keeps working with later versions of the library. Any thread may use
 * a handle. Each handle stays valid when those it was made from are destroyed. */
#ifndef TWINFUSE_TWINFUSE_H
#define TWINFUSE_TWINFUSE_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#define TWINFUSE_VERSION_MAJOR 0
#define TWINFUSE_VERSION_MINOR 2

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors and text ---- */

typedef int32_t twinfuse_status;
enum {
  TWINFUSE_OK = 0,
  TWINFUSE_INVALID_ARGUMENT = 1,
  TWINFUSE_UNAVAILABLE = 2, /* The GPU or a library that was asked for is not there. */
  TWINFUSE_UNSUPPORTED = 3, /* No allowed backend has a right plan for an op. */
  TWINFUSE_OUT_OF_MEMORY = 4,
  TWINFUSE_MISMATCH = 5, /* A checked call found two results that disagree. */
  TWINFUSE_DEVICE_ERROR = 6,
  TWINFUSE_IO_ERROR = 7,
  TWINFUSE_INTERNAL_ERROR = 8
};

const char* twinfuse_version(void);
/* The sentence for this thread's latest failure. It is valid until the thread's next failure. */
const char* twinfuse_last_error(void);

/* A function with a `char** text` returns a new string there. Free it with twinfuse_free_text. */
enum { TWINFUSE_PLAIN_TEXT = 0, TWINFUSE_JSON = 1 };
void twinfuse_free_text(char* text);

/* ---- Tensors ---- */

enum { TWINFUSE_F16 = 0, TWINFUSE_BF16 = 1, TWINFUSE_F32 = 2, TWINFUSE_F64 = 3 };
enum { TWINFUSE_MAX_RANK = 4 };

/* The caller's memory. Activations are [N, H, W, C] or [N, C]. All zeros means "not given". It never grows.
 */
typedef struct twinfuse_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[TWINFUSE_MAX_RANK];
  int64_t strides[TWINFUSE_MAX_RANK]; /* In elements. Read only if `strided` is set. */
  int32_t strided;                    /* Zero means dense, with the last dimension fastest. */
} twinfuse_tensor;

/* ---- Contexts: a device, its backends and their cached plans ---- */

typedef struct twinfuse_context twinfuse_context;

enum {
  TWINFUSE_BACKEND_AUTO = 0,
  TWINFUSE_BACKEND_LEGACY = 1,
  TWINFUSE_BACKEND_GRAPH = 2,
  TWINFUSE_BACKEND_REFERENCE = 3
};
enum { TWINFUSE_MISMATCH_FAILS = 0, TWINFUSE_MISMATCH_LOGS = 1, TWINFUSE_MISMATCH_BANS = 2 };
enum { TWINFUSE_LOG_INFO = 0, TWINFUSE_LOG_WARNING = 1 };
enum {
  TWINFUSE_FAULT_NONE = 0,
  TWINFUSE_FAULT_BORDER_ROW = 1,
  TWINFUSE_FAULT_BIASED_VARIANCE = 2,
  TWINFUSE_FAULT_UNROUNDED_STATISTICS = 3,
  TWINFUSE_FAULT_WRONG_WIRING = 4
};

/* As twinfuse::ContextOptions. Strings are copied. The callbacks and `user` must stay valid until the context
 * and all its plans and buffers are destroyed, and any thread may call them. */
typedef struct twinfuse_context_options {
  size_t size;
  int32_t backend;
  int32_t device; /* -1 is the current one. */
  int32_t tune;
  int32_t tf32;
  int32_t deterministic;
  int32_t on_mismatch;
  int64_t check_every;
  const char* replay_directory;
  const char* cache_directory; /* Null is the default folder; "" keeps nothing on disk. */
  void* user;
  void (*log)(void* user, int32_t level, const char* message);
  /* Both or neither. `allocate` gives memory aligned to 256 bytes, or null if there is no room. */
  void* (*allocate)(void* user, size_t bytes);
  void (*release)(void* user, void* data);
  const char* fault_layer; /* A planted fault is at or below this path. Null means everywhere. */
  int64_t fault;
} twinfuse_context_options;

#define TWINFUSE_CONTEXT_OPTIONS_INIT                                                                       \
  {                                                                                                         \
    sizeof(twinfuse_context_options), TWINFUSE_BACKEND_AUTO, -1, 1, 1, 0, TWINFUSE_MISMATCH_FAILS, 0, NULL, \
        NULL, NULL, NULL, NULL, NULL, NULL, TWINFUSE_FAULT_NONE                                             \
  }

typedef struct twinfuse_context_info {
  size_t size;
  int32_t backend; /* What was asked for, except that AUTO becomes REFERENCE where there is no GPU. */
  int32_t on_gpu;
  size_t bytes; /* Of the buffers and scratch that the context holds. */
  size_t peak_bytes;
  /* Totals over its checked calls. */
  int64_t comparisons;
  int64_t mismatches;
  int64_t skipped;
  int64_t range_warnings;
} twinfuse_context_info;

#define TWINFUSE_CONTEXT_INFO_INIT \
  { sizeof(twinfuse_context_info), 0, 0, 0, 0, 0, 0, 0, 0 }

/* Null options are the defaults. Every destroy function accepts null. */
twinfuse_status twinfuse_context_create(const twinfuse_context_options* options, twinfuse_context** context);
void twinfuse_context_destroy(twinfuse_context* context);
twinfuse_status twinfuse_context_get_info(const twinfuse_context* context, twinfuse_context_info* info);
/* The GPU and library versions, or the CPU and why it is used. */
twinfuse_status twinfuse_context_describe(const twinfuse_context* context, char** text);
/* Whether the calls of this step, counted from 0, should set `check`. Zero for a null context. */
int32_t twinfuse_check_due(const twinfuse_context* context, int64_t step);
twinfuse_status twinfuse_check_report(const twinfuse_context* context, int32_t format, char** text);

/* For callers without an allocator of their own: zeroed memory where the context computes. */
typedef struct twinfuse_buffer twinfuse_buffer;
twinfuse_status twinfuse_buffer_create(const twinfuse_context* context, size_t bytes,
                                       twinfuse_buffer** buffer);
void twinfuse_buffer_destroy(twinfuse_buffer* buffer);
void* twinfuse_buffer_data(const twinfuse_buffer* buffer);
/* In any direction between host and device, after the stream's work. It is complete on return.
 * Here and below, a stream is a cudaStream_t, which the CPU ignores. */
twinfuse_status twinfuse_copy(const twinfuse_context* context, void* to, const void* from, size_t bytes,
                              void* stream);
twinfuse_status twinfuse_synchronize(const twinfuse_context* context, void* stream);

/* ---- Layers: immutable descriptions, without parameters ---- */

typedef struct twinfuse_layer twinfuse_layer;

/* Each kind takes in_channels and the options named here; "conv" is kernel, stride, padding, dilation and
 * groups, and "norm" is mode, eps and momentum. Setting any other is an error. */
enum {
  TWINFUSE_CONV_BN = 1,     /* out_channels, conv, bias, relu, residual, norm, conv_name, bn_name */
  TWINFUSE_BASIC_BLOCK = 2, /* out_channels, conv, bias, norm */
  TWINFUSE_BOTTLENECK = 3,  /* width, out_channels, conv, bias, norm */
  TWINFUSE_BATCH_NORM = 4,  /* relu, residual, norm */
  TWINFUSE_CONV_BIAS = 5,   /* out_channels, conv, relu, residual, alpha1, alpha2, conv_name */
  TWINFUSE_BIAS = 6,        /* relu */
  TWINFUSE_LAYER_NORM = 7,  /* mode, eps */
  TWINFUSE_MAX_POOL = 8,    /* kernel, stride, padding */
  TWINFUSE_GLOBAL_AVG_POOL = 9,
  TWINFUSE_LINEAR = 10 /* out_channels, bias */
};
enum { TWINFUSE_TRAIN = 0, TWINFUSE_FROZEN = 1, TWINFUSE_EVAL = 2 };
/* For an option whose default depends on the kind. It is that of the C++ class. */
enum { TWINFUSE_DEFAULT = -1 };

typedef struct twinfuse_layer_options {
  size_t size;
  int32_t kind;
  int32_t mode;
  int64_t in_channels;
  int64_t out_channels;
  int64_t width;
  int64_t groups;
  int32_t kernel[2]; /* Height and width, or both TWINFUSE_DEFAULT. */
  int32_t stride[2]; /* Likewise. The default is 1, but a max pool's is its kernel. */
  int32_t dilation[2];
  int32_t padding[4]; /* Top, bottom, left and right, or all TWINFUSE_DEFAULT. */
  int32_t bias;       /* 0, 1 or TWINFUSE_DEFAULT. */
  int32_t relu;
  int64_t residual; /* Adds the input z before the ReLU. */
  double eps;
  double momentum;
  double alpha1;
  double alpha2;
  const char* conv_name; /* The parameters' prefixes. Null is "conv" and "bn". */
  const char* bn_name;
  /* For the kinds that take `relu`, and in its place: a name as in spec text, such as "silu". */
  const char* activation;
  const double* slope; /* A leaky ReLU's. Null is 0.01. */
} twinfuse_layer_options;

#define TWINFUSE_LAYER_OPTIONS_INIT(kind)                                                           \
  {                                                                                                 \
    sizeof(twinfuse_layer_options), (kind), TWINFUSE_TRAIN, 0, 0, 0, 1, {-1, -1}, {-1, -1}, {1, 1}, \
        {-1, -1, -1, -1}, -1, 0, 0, 1e-5, 0.1, 1, 1, NULL, NULL, NULL, NULL                         \
  }

enum {
  TWINFUSE_CONV_WEIGHT = 0,   /* [K, C / groups, R, S] */
  TWINFUSE_LINEAR_WEIGHT = 1, /* [out, in] */
  TWINFUSE_PLAIN_BIAS = 2,
  TWINFUSE_NORM_WEIGHT = 3,
  TWINFUSE_NORM_BIAS = 4,
  TWINFUSE_RUNNING_MEAN = 5,
  TWINFUSE_RUNNING_VAR = 6
};

typedef struct twinfuse_parameter_info {
  size_t size;
  const char* name; /* PyTorch's. It lives as long as the layer. */
  int32_t kind;
  int32_t trainable;
  int64_t elements;
  /* Its shape, and the strides that need no conversion, in f32 and without data. Conv and linear weights are
   * used in the activations' type, and converted on each call if they have another. */
  twinfuse_tensor tensor;
} twinfuse_parameter_info;

#define TWINFUSE_PARAMETER_INFO_INIT                                            \
  {                                                                             \
    sizeof(twinfuse_parameter_info), NULL, 0, 0, 0, { NULL, 0, 0, {0}, {0}, 0 } \
  }

twinfuse_status twinfuse_layer_create(const twinfuse_layer_options* options, twinfuse_layer** layer);
/* Members that run one after the other, planned as one. A name prefixes its member's parameters and paths,
 * and "" adds no prefix. Where `names` or an entry is null, the name is the position. */
twinfuse_status twinfuse_layer_sequence(const twinfuse_layer* const* members, const char* const* names,
                                        size_t count, twinfuse_layer** layer);
/* A copy with every norm at or below `path` (all, if it is null) in `mode`. */
twinfuse_status twinfuse_layer_with_mode(const twinfuse_layer* layer, int32_t mode, const char* path,
                                         twinfuse_layer** copy);
void twinfuse_layer_destroy(twinfuse_layer* layer);
/* Parameters and running statistics, in the order in which a plan takes them. Zero for a null layer. */
size_t twinfuse_layer_parameter_count(const twinfuse_layer* layer);
twinfuse_status twinfuse_layer_get_parameter(const twinfuse_layer* layer, size_t index,
                                             twinfuse_parameter_info* info);
/* Writes PyTorch's default initial values to the host. `count` is the parameter's number of elements. */
twinfuse_status twinfuse_layer_initial_values(const twinfuse_layer* layer, size_t index, uint64_t seed,
                                              float* values, size_t count);
/* Folds a CONV_BN's norm into its convolution: writes `weight` and `bias`, and returns their CONV_BIAS. */
twinfuse_status twinfuse_layer_fold(const twinfuse_context* context, const twinfuse_layer* layer,
                                    const twinfuse_tensor* parameters, size_t parameter_count,
                                    const twinfuse_tensor* weight, const twinfuse_tensor* bias, void* stream,
                                    twinfuse_layer** folded);

/* ---- Networks: any graph of nodes, as one layer. docs/networks.md lists the nodes. ---- */

/* Unlike the other handles it changes, so only one thread at a time may use it. */
typedef struct twinfuse_network twinfuse_network;

/* The result of one node. It never grows. */
typedef struct twinfuse_value {
  int64_t node;
  uint64_t stamp;
  int64_t channels;
} twinfuse_value;

/* `x` is the first input. */
twinfuse_status twinfuse_network_create(int64_t in_channels, twinfuse_network** network, twinfuse_value* x);
void twinfuse_network_destroy(twinfuse_network* network);
/* Adds a node such as "conv name=stem k=32 r=3 pad=1", an "input" or an "output". Without inputs it reads the
 * last node. A stride defaults to 1, also for pooling. `result` may be null, or one of the inputs. A call
 * that fails changes nothing. */
twinfuse_status twinfuse_network_add(twinfuse_network* network, const char* node,
                                     const twinfuse_value* inputs, size_t input_count,
                                     twinfuse_value* result);
/* The network as it is now. */
twinfuse_status twinfuse_network_layer(const twinfuse_network* network, twinfuse_layer** layer);

/* ---- Plans: a layer made ready for one input shape. The caller brings all memory. ---- */

typedef struct twinfuse_plan twinfuse_plan;

/* The input's shape and type, and twinfuse::PlanOptions. */
typedef struct twinfuse_plan_options {
  size_t size;
  int64_t n;
  int64_t h;
  int64_t w;
  int32_t dtype;
  int32_t input_gradient;
  int32_t frozen_bn_gradients;
  int32_t single_backward;
  int32_t tf32; /* TWINFUSE_DEFAULT is the context's. */
  int32_t retune;
  int64_t overlap_weight_gradients;
  /* Non-null synchronizes batch norms, as twinfuse::AllReduce. It returns 0, or else the call that it is in
   * fails with TWINFUSE_DEVICE_ERROR. It and `user` must stay valid until the plan is destroyed. */
  int32_t (*all_reduce)(void* user, double* values, size_t count, void* stream);
  void* user;
} twinfuse_plan_options;

#define TWINFUSE_PLAN_OPTIONS_INIT \
  { sizeof(twinfuse_plan_options), 1, 1, 1, TWINFUSE_F32, 1, 1, 0, TWINFUSE_DEFAULT, 0, 1, NULL, NULL }

typedef struct twinfuse_plan_info {
  size_t size;
  twinfuse_tensor input; /* Both without data. */
  twinfuse_tensor output;
  size_t saved_bytes;
  size_t workspace_bytes;            /* If activations and their gradients are dense and 16-byte aligned. */
  size_t workspace_bytes_any_layout; /* If they may not be. */
  int64_t outdated;                  /* A check has banned something that it runs. Plan again. */
  size_t more_input_count;           /* Of a network, besides x and y. */
  size_t more_output_count;
  /* Either workspace may be this much smaller in forward, and in a backward call with `single_backward`. */
  size_t single_backward_saving;
} twinfuse_plan_info;

#define TWINFUSE_PLAN_INFO_INIT \
  { sizeof(twinfuse_plan_info), {NULL, 0, 0, {0}, {0}, 0}, {NULL, 0, 0, {0}, {0}, 0}, 0, 0, 0, 0, 0, 0, 0 }

/* One of those. */
typedef struct twinfuse_tensor_info {
  size_t size;
  const char* name;       /* It lives as long as the plan. */
  twinfuse_tensor tensor; /* Without data. */
  int64_t has_gradient;
} twinfuse_tensor_info;

#define TWINFUSE_TENSOR_INFO_INIT \
  { sizeof(twinfuse_tensor_info), NULL, {NULL, 0, 0, {0}, {0}, 0}, 0 }

/* The arguments of a forward and a backward call; each reads only its own. A null tensor is "not given", and
 * a gradient that is not given is not computed. One struct can serve both calls of a step. */
typedef struct twinfuse_call {
  size_t size;
  const twinfuse_tensor* x;
  const twinfuse_tensor* z; /* Forward's residual, for a layer that takes one. */
  const twinfuse_tensor* y; /* Written by forward, and read unchanged by backward. */
  const twinfuse_tensor* dy;
  const twinfuse_tensor* dx;
  const twinfuse_tensor* dz;
  size_t parameter_count;
  const twinfuse_tensor* parameters;
  const twinfuse_tensor*
      gradients; /* Null, or parallel to `parameters`, with running statistics not given. */
  void* saved;   /* Written by forward, read by backward. Aligned to 256 bytes. */
  size_t saved_bytes;
  void* workspace; /* Likewise aligned. Free again once the call's work on the stream is done. */
  size_t workspace_bytes;
  void* stream;
  int32_t keep_running_statistics; /* Forward leaves them alone. */
  int32_t accumulate;              /* Backward adds to the parameter gradients. */
  int64_t check;                   /* Runs every op a second way and compares. Allocates and synchronizes. */
  /* Backward calls it with a gradient's position once work queued from then on can read that gradient. */
  void (*on_gradient)(void* user, size_t index);
  void* user;
  /* A network's further inputs and outputs, and their gradients. Each is given and written as x, dx, y or dy
   * is. */
  size_t more_input_count;
  const twinfuse_tensor* more_inputs;
  const twinfuse_tensor* more_input_gradients;
  size_t more_output_count;
  const twinfuse_tensor* more_outputs;
  const twinfuse_tensor* more_output_gradients;
  int64_t single_backward; /* Backward may overwrite the saved buffer, and so needs less workspace. */
} twinfuse_call;

#define TWINFUSE_CALL_INIT                                                                                  \
  {                                                                                                         \
    sizeof(twinfuse_call), NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL, NULL, 0, NULL, 0, NULL, 0, 0, \
        0, NULL, NULL, 0, NULL, NULL, 0, NULL, NULL, 0                                                      \
  }

/* Reads a line such as "basic n=8 c=64 h=28 w=28 k=128 stride=2". Unless `options` is null, its shape, type
 * and tf32 are set from the line. */
twinfuse_status twinfuse_layer_parse(const char* spec, twinfuse_layer** layer,
                                     twinfuse_plan_options* options);

/* Chooses, admits and times what the layer needs. Allocates and synchronizes. */
twinfuse_status twinfuse_plan_create(const twinfuse_context* context, const twinfuse_layer* layer,
                                     const twinfuse_plan_options* options, twinfuse_plan** plan);
void twinfuse_plan_destroy(twinfuse_plan* plan);
twinfuse_status twinfuse_plan_get_info(const twinfuse_plan* plan, twinfuse_plan_info* info);
twinfuse_status twinfuse_plan_get_more_input(const twinfuse_plan* plan, size_t index,
                                             twinfuse_tensor_info* info);
twinfuse_status twinfuse_plan_get_more_output(const twinfuse_plan* plan, size_t index,
                                              twinfuse_tensor_info* info);
/* What runs, and why the rest was refused. */
twinfuse_status twinfuse_plan_report(const twinfuse_plan* plan, int32_t format, char** text);
/* Without `check` these neither allocate device memory nor synchronize, so a CUDA graph can capture them. */
twinfuse_status twinfuse_forward(const twinfuse_plan* plan, const twinfuse_call* call);
twinfuse_status twinfuse_backward(const twinfuse_plan* plan, const twinfuse_call* call);

/* ---- For languages that cannot use the _INIT macros. The other structs start as zeros and their size. ----
 */

twinfuse_status twinfuse_context_options_init(twinfuse_context_options* options, size_t size);
twinfuse_status twinfuse_layer_options_init(twinfuse_layer_options* options, size_t size, int32_t kind);
twinfuse_status twinfuse_plan_options_init(twinfuse_plan_options* options, size_t size);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
