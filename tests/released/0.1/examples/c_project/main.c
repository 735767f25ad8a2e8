/* Trains one block towards a constant, on the GPU if there is one. Its loss and SGD run on the host, so it
 * needs no CUDA compiler. */
#include <stdio.h>
#include <stdlib.h>
#include <twinfuse/twinfuse.h>

enum { N = 4, SIDE = 6, CHANNELS = 8, ELEMENTS = N * SIDE * SIDE * CHANNELS, STEPS = 30 };
enum { MOST_PARAMETERS = 16, MOST_WEIGHTS = CHANNELS * CHANNELS * 3 * 3 };
static const float rate = 2, target = 2;

static twinfuse_context* context;
static twinfuse_buffer* buffers[2 * MOST_PARAMETERS + 5];
static size_t buffer_count;

static void must(twinfuse_status status) {
  if (status == TWINFUSE_OK) return;
  fprintf(stderr, "%s\n", twinfuse_last_error());
  exit(1);
}

/* A trainer with its own allocator passes its own pointers instead. */
static void* allocate(size_t bytes) {
  must(twinfuse_buffer_create(context, bytes, &buffers[buffer_count]));
  return twinfuse_buffer_data(buffers[buffer_count++]);
}

static void copy(void* to, const void* from, size_t count) {
  must(twinfuse_copy(context, to, from, count * sizeof(float), NULL));
}

static float take_loss(const twinfuse_tensor* y, const twinfuse_tensor* dy) {
  float values[ELEMENTS], loss = 0;
  copy(values, y->data, ELEMENTS);
  for (int i = 0; i < ELEMENTS; ++i) {
    const float error = values[i] - target;
    values[i] = error / ELEMENTS;
    loss += values[i] * error / 2;
  }
  copy(dy->data, values, ELEMENTS);
  return loss;
}

static void descend(const twinfuse_tensor* parameter, const twinfuse_tensor* gradient, size_t count) {
  float weights[MOST_WEIGHTS], slopes[MOST_WEIGHTS];
  copy(weights, parameter->data, count);
  copy(slopes, gradient->data, count);
  for (size_t i = 0; i < count; ++i) weights[i] -= rate * slopes[i];
  copy(parameter->data, weights, count);
}

int main(void) {
  twinfuse_context_options context_options = TWINFUSE_CONTEXT_OPTIONS_INIT;
  context_options.check_every = 10;
  must(twinfuse_context_create(&context_options, &context));

  twinfuse_layer* block;
  twinfuse_layer_options block_options = TWINFUSE_LAYER_OPTIONS_INIT(TWINFUSE_BASIC_BLOCK);
  block_options.in_channels = CHANNELS;
  must(twinfuse_layer_create(&block_options, &block));

  twinfuse_plan* plan;
  twinfuse_plan_options plan_options = TWINFUSE_PLAN_OPTIONS_INIT;
  twinfuse_plan_info needs = TWINFUSE_PLAN_INFO_INIT;
  plan_options.n = N;
  plan_options.h = plan_options.w = SIDE;
  must(twinfuse_plan_create(context, block, &plan_options, &plan));
  must(twinfuse_plan_get_info(plan, &needs));

  const size_t count = twinfuse_layer_parameter_count(block);
  twinfuse_tensor parameters[MOST_PARAMETERS], gradients[MOST_PARAMETERS] = {{0}};
  size_t sizes[MOST_PARAMETERS];
  for (size_t i = 0; i < count; ++i) {
    twinfuse_parameter_info info = TWINFUSE_PARAMETER_INFO_INIT;
    float initial[MOST_WEIGHTS];
    must(twinfuse_layer_get_parameter(block, i, &info));
    sizes[i] = (size_t)info.elements;
    must(twinfuse_layer_initial_values(block, i, 0, initial, sizes[i]));
    parameters[i] = info.tensor;
    parameters[i].data = allocate(sizes[i] * sizeof(float));
    copy(parameters[i].data, initial, sizes[i]);
    if (!info.trainable) continue;
    gradients[i] = info.tensor;
    gradients[i].data = allocate(sizes[i] * sizeof(float));
  }

  float images[ELEMENTS];
  twinfuse_tensor x = needs.input, y = needs.output, dy = needs.output;
  x.data = allocate(sizeof images);
  y.data = allocate(sizeof images);
  dy.data = allocate(sizeof images);
  for (int i = 0; i < ELEMENTS; ++i) images[i] = (float)(rand() % 2001 - 1000) / 1000;
  copy(x.data, images, ELEMENTS);

  twinfuse_call call = TWINFUSE_CALL_INIT;
  call.x = &x;
  call.y = &y;
  call.dy = &dy;
  call.parameter_count = count;
  call.parameters = parameters;
  call.gradients = gradients;
  call.saved = allocate(call.saved_bytes = needs.saved_bytes);
  call.workspace = allocate(call.workspace_bytes = needs.workspace_bytes);

  float losses[STEPS];
  for (int step = 0; step < STEPS; ++step) {
    call.check = twinfuse_check_due(context, step);
    must(twinfuse_forward(plan, &call));
    losses[step] = take_loss(&y, &dy);
    must(twinfuse_backward(plan, &call));
    for (size_t i = 0; i < count; ++i) {
      if (gradients[i].data != NULL) descend(&parameters[i], &gradients[i], sizes[i]);
    }
  }

  char* report;
  must(twinfuse_check_report(context, TWINFUSE_PLAIN_TEXT, &report));
  printf("The loss went from %g to %g.\n%s\n", losses[0], losses[STEPS - 1], report);
  twinfuse_free_text(report);
  while (buffer_count > 0) twinfuse_buffer_destroy(buffers[--buffer_count]);
  twinfuse_plan_destroy(plan);
  twinfuse_layer_destroy(block);
  twinfuse_context_destroy(context);
  return losses[STEPS - 1] < losses[0] / 2 ? 0 : 1;
}
