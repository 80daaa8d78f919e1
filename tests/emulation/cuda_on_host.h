// Enough of CUDA to run a kernel on the host: a thread per CUDA thread, and real barriers.
// Every buffer is an allocation of its exact size, so AddressSanitizer sees each overrun.
#include <pthread.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after the other

struct Dim {
  unsigned x;
};
static thread_local Dim threadIdx;
static Dim blockIdx, gridDim;
static void* shared_memory;
#define dynamic_shared static_cast<Complex*>(shared_memory)

// ThreadSanitizer takes a barrier's later rounds to order earlier ones, which would hide races.
// Taking turns among several barriers keeps neighbouring rounds apart.
struct Barrier {
  static constexpr int kTurns = 4;
  pthread_barrier_t turns[kTurns];
  void init(int count) {
    for (auto& barrier : turns) pthread_barrier_init(&barrier, nullptr, count);
  }
  void wait(int& round) { pthread_barrier_wait(&turns[round++ % kTurns]); }
};
static Barrier block_barrier, team_barriers[2][128];  // teams of 8 and of 16 lanes
static thread_local int block_round, team_round;

inline unsigned thread_index() { return threadIdx.x; }
inline void __syncthreads() { block_barrier.wait(block_round); }
inline void __syncwarp(unsigned mask) {
  const int size = __builtin_popcount(mask), first = threadIdx.x % 32 / size * size;
  if ((size != 8 && size != 16) || mask != ((1u << size) - 1) << first) std::abort();
  team_barriers[size / 16][threadIdx.x / size].wait(team_round);
}

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) std::abort();  // a GPU faults here
  return *address;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
#ifdef __aarch64__
using HostHalf = __fp16;
#else
using HostHalf = _Float16;
#endif
inline float half_to_float(unsigned short bits) { return same_bits<HostHalf>(bits); }
inline unsigned short float_to_half(float value) {
  return same_bits<unsigned short, HostHalf>(value);
}
inline float rsqrtf(float value) noexcept { return 1 / std::sqrt(value); }
inline void sincospif(float turns, float* sine, float* cosine) {
  *sine = std::sin(M_PI * turns), *cosine = std::cos(M_PI * turns);
}

inline uint64_t read_word() {
  uint64_t word;
  if (std::fread(&word, 8, 1, stdin) != 1) std::abort();
  return word;
}

// An argument as the launcher packed it: its size and bytes, then the buffer it points to, if any.
struct Argument {
  uint64_t size, value, buffer_bytes;

  static Argument read() {
    Argument argument = {read_word(), read_word(), read_word()};
    if (argument.buffer_bytes) {
      const int misalignment = argument.value % 16;
      char* buffer = static_cast<char*>(std::malloc(argument.buffer_bytes + misalignment));
      if (std::fread(buffer + misalignment, argument.buffer_bytes, 1, stdin) != 1) std::abort();
      argument.value = reinterpret_cast<uint64_t>(buffer + misalignment);
    }
    return argument;
  }

  template <class T>
  T as() const {
    const bool is_pointer = buffer_bytes || (std::is_pointer_v<T> && !value);
    if (size != sizeof(T) || is_pointer != std::is_pointer_v<T>) {
      std::fputs("an argument does not match the kernel's parameter\n", stderr), std::exit(3);
    }
    return same_bits<T>(value);
  }
};

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), const std::vector<Argument>& arguments,
          std::index_sequence<I...>) {
  kernel(arguments.at(I).template as<Parameters>()...);
}

// Reads a launch from stdin, runs it, and writes the buffers back to stdout.
template <class... Parameters>
int run_launch(void (*kernel)(Parameters...)) {
  gridDim.x = read_word();
  const unsigned threads = read_word(), shared_bytes = read_word();
  if (read_word() != sizeof...(Parameters)) return std::fputs("wrong argument count\n", stderr), 3;
  std::vector<Argument> arguments;
  while (arguments.size() < sizeof...(Parameters)) arguments.push_back(Argument::read());
  block_barrier.init(threads);
  for (int i = 0; i < 128; ++i) team_barriers[0][i].init(8), team_barriers[1][i].init(16);
  shared_memory = std::malloc(shared_bytes);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    std::memset(shared_memory, 0xff, shared_bytes);  // NaN
    std::vector<std::thread> block;
    for (unsigned i = 0; i < threads; ++i) {
      block.emplace_back([&, i] {
        threadIdx.x = i;
        call(kernel, arguments, std::index_sequence_for<Parameters...>{});
      });
    }
    for (std::thread& thread : block) thread.join();
  }
  for (const Argument& argument : arguments) {
    if (argument.buffer_bytes) {
      std::fwrite(reinterpret_cast<void*>(argument.value), argument.buffer_bytes, 1, stdout);
    }
  }
  return 0;
}
