// The few structures of XLA's foreign function interface, version 0.3, that the kernel uses.
// XLA keeps their layout stable and only appends to them, so the build needs no jaxlib.

#pragma once

#include <cstddef>
#include <cstdint>

namespace xla {

constexpr int kMajor = 0, kMinor = 3;
constexpr int kMetadataExtension = 1, kExecuteStage = 3, kArrayAttribute = 1, kInvalidArgument = 3;
enum Type : int { S8 = 2, S16 = 3, S32 = 4, S64 = 5, U32 = 8, F16 = 10, F32 = 11, BF16 = 16 };

struct Error;
struct Future;
struct Context;

// clang-format off
struct Extension { size_t size; int type; Extension* next; };
struct Header { size_t size; Extension* extension; };

struct Version { Header header; int major, minor; };
struct Metadata { size_t size; Version version; uint32_t traits; };
struct MetadataExtension { Extension base; Metadata* metadata; };

struct Buffer { Header header; Type type; char* data; int64_t rank; int64_t* dims; };
struct Buffers { Header header; int64_t count; int* kinds; Buffer** items; };
struct Array { Type type; size_t count; void* data; };
struct Attributes { Header header; int64_t count; int* kinds; void** names; void** items; };

struct NewError { Header header; const char* message; int code; };
struct DestroyError { Header header; Error* error; };
struct Schedule { Header header; Context* context; void (*task)(void*); void* data; };
struct CountThreads { Header header; Context* context; int64_t* count; };
struct WithFuture { Header header; Future* future; };
// clang-format on

struct Api {
  Header header;
  Version version;
  void* internal;
  Error* (*new_error)(NewError*);
  void* error_message;
  void (*destroy_error)(DestroyError*);
  void* unused[8];
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
  Error* (*new_future)(WithFuture*);
  Error* (*complete_future)(WithFuture*);
};

struct Frame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
  Future* future;
};

// Calls into XLA, and gives its error, if any.
template <typename Result, typename Arguments, typename... Fields>
Result call(Result (*function)(Arguments*), Fields... fields) {
  Arguments arguments{{sizeof(Arguments), nullptr}, fields...};
  return function(&arguments);
}

}  // namespace xla
