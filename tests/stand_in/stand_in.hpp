// Controls of the stand-in for libcudnn.so.9, which computes on host memory. Tests look them up with dlsym.
#pragma once

extern "C" {

// 0, the default, refuses op 0 with statistics, as an H100 does. 1 accepts it in f16, as an A100 does.
void twinfuse_stand_in_accept_statistics(int yes);

// What cudnnGetVersion returns, such as 91400. It starts as that of the headers.
void twinfuse_stand_in_set_version(int version);

// Returns and clears the record of plans asked for and of work done, separated by newlines:
//   make op0 stats=1 prologue=1 refused     make op1 prologue=0 ok     make op5 ok
//   execute op0 stats=0 prologue=1          execute op1 prologue=0     execute op5
//   classic forward                         classic backward_data      classic backward_filter
// The text lasts until this thread's next call.
const char* twinfuse_stand_in_take_calls();
}
