// Runs one elementwise program over many arrays, in one pass over memory.
//
// A *program* works on one *tile* at a time, and keeps its latest result in eight vector
// registers. Its other operands are *slots*: first the *streams*, which come from or go to
// XLA's buffers, and then temporaries. A *job* says where the streams of one array lie.
// program.py writes the table that describes all this, and nothing in the table is trusted.

#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>
#include <vector>

#include "lanes.h"
#include "xla.h"

namespace {

constexpr int kRegisters = 8, kTile = kRegisters * kLanes;
constexpr int kStrip = 256, kLongestStrip = 1024;  // entries that are converted at a time
constexpr int kShortestBlock = 16, kMostSlots = 256;
constexpr int kAhead = 512;          // entries to prefetch
constexpr int64_t kPiece = 1 << 16;  // entries that a thread takes at a time

// `x` is the latest result, `a` and `b` are slots, and `index` is the first entry's.
#define INSTRUCTIONS(X)                                                 \
  X(copy, x)                                                            \
  X(add, x + a)                                                         \
  X(sub, x - a)                                                         \
  X(sub_from, a - x)                                                    \
  X(mul, x * a)                                                         \
  X(add_product, x + a * b)                                             \
  X(mul_add, x * a + b)                                                 \
  X(div, x / a)                                                         \
  X(div_into, a / x)                                                    \
  X(max, maximum(x, a))                                                 \
  X(min, minimum(x, a))                                                 \
  X(sqrt, root(x))                                                      \
  X(sign, sign(x))                                                      \
  X(round, nearest(x))                                                  \
  X(floor, below(x))                                                    \
  X(lt, x < a)                                                          \
  X(le, x <= a)                                                         \
  X(gt, x > a)                                                          \
  X(ge, x >= a)                                                         \
  X(eq, x == a)                                                         \
  X(ne, x != a)                                                         \
  X(select, I(x) < 0 ? b : a)                                           \
  X(kept_unless, I(a) < 0 ? b : x)                                      \
  X(kept_if, I(a) < 0 ? x : b)                                          \
  X(and, I(x) & I(a))                                                   \
  X(or, I(x) | I(a))                                                    \
  X(xor, I(x) ^ I(a))                                                   \
  X(int_sub, U(x) - U(a))                                               \
  X(int_eq, I(x) == I(a))                                               \
  X(from_int, to_float(I(x)))                                           \
  X(to_int16, U(to_short(x)) << 16)                                     \
  X(to_bfloat16, to_bfloat16(x))                                        \
  X(from_float16, from_float16(U(x) >> 16))                             \
  X(to_float16, to_float16(x) << 16)                                    \
  X(squarable, squarable(x))                                            \
  X(uniform, to_float(I(finished(noise(index, U(x))) >> 8)) * 0x1p-24f) \
  X(dither, dither(x, noise(index, U(a))))

#define NAME(name, value) " " #name
constexpr char kNames[] = "stop" INSTRUCTIONS(NAME);
#define ONE(name, value) +1
constexpr int kStop = 0, kInstructions = 1 INSTRUCTIONS(ONE);

enum Kind { kScalar, kRead32, kRead16, kReadCodes, kWrite32, kWrite16, kWriteCodes, kKinds };
constexpr int kWidths[] = {4, 4, 2, 1, 4, 2, 1};

// A jump costs as much as the arithmetic, so an instruction may first store the latest
// result, and then load another. It has an entry for each choice of those, and again for a
// scalar `a`, which need be read only once.
struct Instruction {
  uint16_t entry;
  uint8_t store, load, a, b;
};

struct Stream {
  char *data, *scales;  // only codes have scales
  uint32_t salt;
};

struct Job {
  int64_t size;
  int block, strip;
};

struct Piece {
  size_t job;
  int64_t begin, end;
};

struct Work {
  int slots;
  std::vector<Kind> kinds;
  std::vector<std::pair<int, int>> fetched;  // the slot and width of each array that is read
  std::vector<Instruction> code;
  std::vector<Job> jobs;
  std::vector<Stream> streams;  // by job, then by slot
  std::vector<Piece> pieces;
  std::vector<std::vector<char>> copies;
  int64_t entries = 0;

  std::atomic<size_t> taken{0}, finished{0};
  const xla::Api* api = nullptr;
  xla::Future* future = nullptr;
};

// Running

#define EACH _Pragma("GCC unroll 8") for (int r = 0; r < kRegisters; r++)

// Runs the program on `n` entries. The first `moving` slots advance from tile to tile.
void interpret(const Work& work, const Stream* streams, float** slots, int moving, int64_t start,
               int n) {
#define FOUR(name) &&do_##name, &&load_##name, &&store_##name, &&both_##name,
#define ENTRIES(name, value) FOUR(name##_array) FOUR(name##_scalar)
  static const void* const labels[] = {FOUR(stop) FOUR(stop) INSTRUCTIONS(ENTRIES)};
  const Instruction* const code = work.code.data();
  F latest[kRegisters] = {};
  for (int64_t first = start; first < start + n; first += kTile) {
    for (const auto& [s, width] : work.fetched) {
      const char* ahead = streams[s].data + (first + kAhead) * width;
      const auto fetch = [&](int line, int end) {
        for (; line < end; line++) __builtin_prefetch(ahead + 64 * line);
      };
      fetch(0, 1);  // constant bounds, so that each loop unrolls
      if (width > 1) fetch(1, kTile / 32);
      if (width > 2) fetch(kTile / 32, kTile / 16);
    }
    const Instruction* now = code;
    goto* labels[now->entry];

#define STORE { float* to = slots[now->store]; EACH write(to + r * kLanes, latest[r]); }
#define LOAD { const float* from = slots[now->load]; EACH latest[r] = read<F>(from + r * kLanes); }
#define ENTER(name) store_##name: STORE goto do_##name; both_##name: STORE load_##name: LOAD do_##name:
#define VARIANT(name, value, stride)                                                \
  ENTER(name) {                                                                     \
    const float *first_slot = slots[now->a], *second_slot = slots[now->b];          \
    EACH {                                                                          \
      [[maybe_unused]] const F x = latest[r], a = read<F>(first_slot + r * stride), \
                               b = read<F>(second_slot + r * kLanes);               \
      [[maybe_unused]] const uint32_t index = uint32_t(first) + r * kLanes;         \
      latest[r] = F(value);                                                         \
    }                                                                               \
    goto* labels[(++now)->entry];                                                   \
  }
#define STEP(name, value) VARIANT(name##_array, value, kLanes) VARIANT(name##_scalar, value, 0)
    INSTRUCTIONS(STEP)
    ENTER(stop) for (int s = 0; s < moving; s++) slots[s] += kTile;
  }
}

// Brings entries that the program cannot read in place into `room`.
void unpack(Kind kind, const Stream& stream, int block, int64_t start, int n, float* room) {
  const char* from = stream.data + start * kWidths[kind];
  if (kind == kRead32) std::memcpy(room, from, 4 * n);
  if (kind == kRead16) {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes) write(room + i, U(widen(read<Shorts>(from + 2 * i))) << 16);
    for (; i < n; i++) write(room + i, uint32_t(read<uint16_t>(from + 2 * i)) << 16);
  }
  if (kind == kReadCodes) {
    const char* scale = stream.scales + start / block * 4;
    for (int i = 0; i < n; i += block, scale += 4)
      dequantize(from + i, read<int32_t>(scale), block, room + i);
  }
}

void pack(Kind kind, const Stream& stream, int block, int64_t start, int n, const float* room) {
  char* to = stream.data + start * kWidths[kind];
  if (kind == kWrite32) std::memcpy(to, room, 4 * n);
  if (kind == kWrite16) {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes)
      narrow(read<I>(room + i) >> 16, reinterpret_cast<Shorts*>(to + 2 * i));
    for (; i < n; i++) write(to + 2 * i, int16_t(read<int32_t>(room + i) >> 16));
  }
  if (kind == kWriteCodes) {
    alignas(64) float notes[kLongestStrip];
    char* scale = stream.scales + start / block * 4;
    for (int i = 0; i < n; i += block, scale += 4)
      write(scale, quantize(room + i, block, uint32_t(start + i), stream.salt, to + i, notes));
  }
}

// Subnormal numbers count as zero while it lives, as they do in XLA's own loops.
struct Flushing {
#if defined(__x86_64__)
  const unsigned before = _mm_getcsr();
  Flushing() { _mm_setcsr(before | 0x8040); }
  ~Flushing() { _mm_setcsr(before); }
#else
  uint64_t before;
  Flushing() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" : : "r"(before | 1 << 24) : "memory");
  }
  ~Flushing() { asm volatile("msr fpcr, %0" : : "r"(before) : "memory"); }
#endif
};

// Takes pieces until none is left. Whoever finishes the last one tells XLA.
void serve(Work& work) {
  struct alignas(64) Line {
    float entries[16];
  };
  constexpr int kRoom = kLongestStrip + kTile + 16;  // not a power of two, for the cache's sake
  const int count = int(work.kinds.size());
  const int moving = count - int(std::count(work.kinds.begin(), work.kinds.end(), kScalar));
  thread_local std::vector<Line> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), (moving * kRoom + work.slots * kTile) / 16));
  float *const rooms = reinterpret_cast<float*>(scratch.data()), *slots[kMostSlots];
  for (int s = moving; s < work.slots; s++) slots[s] = rooms + moving * kRoom + s * kTile;

  const Flushing flushing;
  const Stream* before = nullptr;
  for (size_t p; (p = work.taken++) < work.pieces.size();) {
    const Piece& piece = work.pieces[p];
    const Job& job = work.jobs[piece.job];
    const Stream* streams = work.streams.data() + piece.job * count;
    for (int s = moving; s < count; s++)
      if (!before || before[s].data != streams[s].data)
        for (int i = 0; i < kTile; i++) std::memcpy(slots[s] + i, streams[s].data, 4);
    before = streams;

    for (int64_t start = piece.begin; start < piece.end; start += job.strip) {
      const int n = int(std::min<int64_t>(job.strip, piece.end - start));
      const auto in_place = [&](int s) { return n % kTile == 0 && kWidths[work.kinds[s]] == 4; };
      for (int s = 0; s < moving; s++) {
        slots[s] = in_place(s) ? reinterpret_cast<float*>(streams[s].data) + start : rooms + s * kRoom;
        if (!in_place(s)) unpack(work.kinds[s], streams[s], job.block, start, n, slots[s]);
      }
      interpret(work, streams, slots, moving, start, n);
      for (int s = 0; s < moving; s++)
        if (!in_place(s)) pack(work.kinds[s], streams[s], job.block, start, n, rooms + s * kRoom);
    }
    if (++work.finished == work.pieces.size() && work.future)
      xla::call(work.api->complete_future, work.future);
  }
}

// Reading the table

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Table {
  const int64_t *at, *end;

  int64_t next(int64_t least, int64_t most) {
    require(at < end, "eqopt: a malformed program ends too soon");
    require(least <= *at && *at <= most, "eqopt: a malformed program has a number out of range");
    return *at++;
  }
};

struct Span {
  char* data;
  int64_t bytes;
};

Span span_of(const xla::Buffer* buffer) {
  const xla::Type type = buffer->type;
  int64_t bytes = type == xla::S8                                             ? 1
                  : type == xla::S16 || type == xla::F16 || type == xla::BF16 ? 2
                  : type == xla::S32 || type == xla::U32 || type == xla::F32  ? 4
                                                                              : 0;
  for (int64_t axis = 0; axis < buffer->rank; axis++) bytes *= buffer->dims[axis];
  return {buffer->data, bytes};
}

void read_program(Table& table, Work& work) {
  const int count = int(table.next(1, kMostSlots));
  work.slots = int(table.next(count, kMostSlots));
  for (int s = 0; s < count; s++) {  // scalars come last
    const bool after_scalar = s > 0 && work.kinds.back() == kScalar;
    work.kinds.push_back(Kind(table.next(0, after_scalar ? 0 : kKinds - 1)));
    if (const Kind kind = work.kinds[s]; kind != kScalar && kind < kWrite32)
      work.fetched.emplace_back(s, kWidths[kind]);
  }
  for (int64_t op = -1; op != kStop;) {
    op = table.next(0, kInstructions - 1);
    const int64_t last = work.slots - 1, store = table.next(-1, last), load = table.next(-1, last);
    require(store < 0 || store >= count || work.kinds[store] >= kWrite32,
            "eqopt: a malformed program writes to an input");
    const uint8_t a = uint8_t(table.next(0, last)), b = uint8_t(table.next(0, last));
    const bool is_scalar = a < count && work.kinds[a] == kScalar;
    const int64_t entry = 8 * op + 4 * is_scalar + 2 * (store >= 0) + (load >= 0);
    work.code.push_back({uint16_t(entry), uint8_t(store), uint8_t(load), a, b});
  }
}

// XLA may hand one buffer both to an argument that a result overwrites, and to another
// argument that happens to be equal. The program knows only of the first, so the other is copied.
void protect(Table& table, std::vector<Span>& arguments, const std::vector<Span>& results,
             Work& work) {
  std::vector<char*> written;
  for (const Span& result : results) written.push_back(result.data);
  std::sort(written.begin(), written.end());
  for (Span& x : arguments)
    if (!table.next(0, 1) && std::binary_search(written.begin(), written.end(), x.data))
      x.data = work.copies.emplace_back(x.data, x.data + x.bytes).data();
}

void read_jobs(Table& table, const xla::Frame& frame, Work& work) {
  std::vector<Span> arguments(frame.arguments.count), results(frame.results.count);
  std::transform(frame.arguments.items, frame.arguments.items + arguments.size(),
                 arguments.begin(), span_of);
  std::transform(frame.results.items, frame.results.items + results.size(), results.begin(),
                 span_of);
  protect(table, arguments, results, work);

  const auto place = [&](const std::vector<Span>& spans, int64_t entries, int width) {
    const Span& span = spans[table.next(0, int64_t(spans.size()) - 1)];
    return span.data + table.next(0, span.bytes / width - entries) * width;
  };
  while (table.at < table.end) {
    Job job{table.next(0, int64_t{1} << 48), int(table.next(kShortestBlock, kLongestStrip)), 0};
    do job.strip += job.block;
    while ((job.strip < kStrip || job.strip % kTile) && job.strip + job.block <= kLongestStrip);
    for (const Kind kind : work.kinds) {
      const auto& side = kind >= kWrite32 ? results : arguments;
      Stream stream{place(side, kind == kScalar ? 1 : job.size, kWidths[kind]), nullptr, 0};
      if (kind == kReadCodes || kind == kWriteCodes) {
        require(job.size % job.block == 0, "eqopt: a malformed program has a broken block");
        stream.scales = place(side, job.size / job.block, 4);
      }
      if (kind == kWriteCodes) stream.salt = read<uint32_t>(place(arguments, 1, 4));
      work.streams.push_back(stream);
    }
    const int64_t step = kPiece / job.strip * job.strip;
    for (int64_t begin = 0; begin < job.size; begin += step)
      work.pieces.push_back({work.jobs.size(), begin, std::min(begin + step, job.size)});
    work.jobs.push_back(job);
    work.entries += job.size;
  }
}

// Meeting XLA

bool succeeds(const xla::Api* api, xla::Error* error) {
  if (error) xla::call(api->destroy_error, error);
  return !error;
}

// Other threads join in as they become free. Nobody waits for them, which could deadlock.
void share(xla::Frame* frame, const std::shared_ptr<Work>& work) {
  const xla::Api* api = frame->api;
  int64_t threads = 1;
  xla::WithFuture created{{sizeof created, nullptr}, nullptr};
  if (work->entries < 2 * kPiece ||
      !succeeds(api, xla::call(api->count_threads, frame->context, &threads)) ||
      !succeeds(api, api->new_future(&created)))
    return;
  work->api = api;
  frame->future = work->future = created.future;
  using Share = std::shared_ptr<Work>;
  void (*task)(void*) = [](void* data) { serve(**std::unique_ptr<Share>(static_cast<Share*>(data))); };
  for (int64_t i = 1; i < std::min(threads, work->entries / kPiece); i++)
    if (Share* data = new Share(work); !succeeds(api, xla::call(api->schedule, frame->context, task, data)))
      delete data;
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" xla::Error* eqopt_run_1(xla::Frame* frame) try {
  if (xla::Extension* asked = frame->header.extension; asked && asked->type == xla::kMetadataExtension) {
    xla::Metadata* metadata = reinterpret_cast<xla::MetadataExtension*>(asked)->metadata;
    metadata->version = {{sizeof(xla::Version), nullptr}, xla::kMajor, xla::kMinor};
    metadata->traits = 0;
    return nullptr;
  }
  const xla::Attributes& attributes = frame->attributes;
  require(frame->stage == xla::kExecuteStage && attributes.count == 1 &&
              attributes.kinds[0] == xla::kArrayAttribute &&
              static_cast<xla::Array*>(attributes.items[0])->type == xla::S64,
          "eqopt: a malformed program is not one table of int64");
  const xla::Array* array = static_cast<xla::Array*>(attributes.items[0]);
  const int64_t* numbers = static_cast<int64_t*>(array->data);
  Table table{numbers, numbers + array->count};

  const auto work = std::make_shared<Work>();
  read_program(table, *work);
  read_jobs(table, *frame, *work);
  share(frame, work);
  serve(*work);
  return nullptr;
} catch (const std::exception& error) {
  return xla::call(frame->api->new_error, error.what(), xla::kInvalidArgument);
}

extern "C" const char* eqopt_instructions() { return kNames; }

// The instruction sets that this processor runs, the fastest first.
extern "C" const char* eqopt_instruction_sets() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    return "avx512 avx2 sse2";
  return __builtin_cpu_supports("avx2") ? "avx2 sse2" : "sse2";
}

#pragma GCC visibility pop
