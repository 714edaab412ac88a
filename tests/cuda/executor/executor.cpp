// Runs a CUDA grid on one CPU thread: blocks one after another, and each thread of a block as a fiber.
//
// A warp runs on alone until it reaches a barrier, so a missing one lets it get as far ahead as it ever could.
// Shared memory is allocated to the byte and filled with NaN for each block.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "../../../csrc/transformer/cpu/simd.h"
#include "host.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers on this stack, stores the stack pointer in *from, and resumes `to`.
extern "C" void switch_stack(void** from, void* to);
#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_SLOT = 6;
asm(R"(
  .pushsection .text
  .globl switch_stack
  .hidden switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_SLOT = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl switch_stack
  .hidden switch_stack
switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");
#else
#error "The executor switches fibers on x86-64 and 64-bit Arm only."
#endif

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = (64 << 10) + 320;  // not a power of two, or all stacks would share cache sets
enum Order { FORWARD, REVERSED, SHUFFLED };
enum State { READY, AT_WARP_OP, AT_BARRIER, DONE };

struct Fiber {
  void* stack_pointer;
  State state;
  Site site;
  unsigned mask;
  int exchanges;
};

Fiber fibers[MAX_THREADS];
Exchange exchanges[MAX_THREADS / WARP][2];  // two, as a lane can be one exchange ahead of another
void* scheduler;
char* stacks;
float* shared;
void (*kernel)(const void*);
const void* arguments;
std::mt19937 shuffler;
std::string failure;

void yield(State state, Site site) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, self.site = site;
  switch_stack(&self.stack_pointer, scheduler);
}

__attribute__((no_sanitize("address"))) void start_fiber() {
  kernel(arguments);
  fibers[threadIdx.x].state = DONE;
  switch_stack(&fibers[threadIdx.x].stack_pointer, scheduler);
}

std::vector<long> ordered(long count, int order) {
  std::vector<long> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == REVERSED) std::reverse(indices.begin(), indices.end());
  if (order == SHUFFLED) std::shuffle(indices.begin(), indices.end(), shuffler);
  return indices;
}

// Lets the fibers go on if any is in `state`. All of them must be, and at the same line.
bool release(Fiber* begin, Fiber* end, State state, const char* what) {
  const Fiber* waiting = std::find_if(begin, end, [&](const Fiber& fiber) { return fiber.state == state; });
  if (waiting == end) return false;
  const Site site = waiting->site;
  for (Fiber* fiber = begin; fiber != end; fiber++) {
    const bool joins = fiber->state == state && fiber->site.line == site.line && fiber->site.file == site.file;
    if (!joins || (state == AT_WARP_OP && fiber->mask != ~0u)) {
      failure = std::string("divergent ") + what + " at " + site.file + ":" + std::to_string(site.line);
      return false;
    }
    fiber->state = READY;
  }
  return true;
}

void run_block(int threads, size_t shared_bytes, int order) {
  const std::unique_ptr<char[]> memory(new char[shared_bytes]);
  shared = (float*)memset(memory.get(), 0xff, shared_bytes);
  for (int thread = 0; thread < threads; thread++) {
    void** frame = (void**)(stacks + (thread + 1) * STACK_BYTES) - FRAME_WORDS;
    std::fill_n(frame, FRAME_WORDS, nullptr);
    frame[RETURN_SLOT] = (void*)start_fiber;
    fibers[thread] = {frame, READY, {}, 0, 0};
  }
  do {
    for (const long warp : ordered(threads / WARP, order)) {
      const std::vector<long> lanes = ordered(WARP, order);
      do {
        for (const long lane : lanes) {
          threadIdx.x = warp * WARP + lane;
          switch_stack(&scheduler, fibers[threadIdx.x].stack_pointer);
        }
      } while (release(fibers + warp * WARP, fibers + (warp + 1) * WARP, AT_WARP_OP, "warp operation"));
      if (!failure.empty()) return;
      // A warp that has left while others wait at a barrier is a failure below, so none is resumed after its end.
    }
  } while (release(fibers, fibers + threads, AT_BARRIER, "barrier"));
}

float half_of(bool bf16, unsigned word, int index) {
  const unsigned short bits = word >> (16 * index);
  return bf16 ? __uint_as_float(unsigned(bits) << 16) : fp16_to_float(bits);
}

}  // namespace

float* shared_memory() { return shared; }

void wait_for_block(Site site) { yield(AT_BARRIER, site); }

const Exchange& exchange_in_warp(Site site, unsigned mask, const unsigned* words, int count) {
  Fiber& self = fibers[threadIdx.x];
  Exchange& exchange = exchanges[threadIdx.x / WARP][self.exchanges++ % 2];
  for (int i = 0; i < count; i++) exchange[threadIdx.x % WARP][i] = words[i];
  self.mask = mask;
  yield(AT_WARP_OP, site);
  return exchange;
}

// mma.sync.m16n8k16, from the PTX manual's tables of which lane holds which element.
void multiply_fragments(Site site, bool bf16, float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const unsigned words[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const Exchange& lanes = exchange_in_warp(site, ~0u, words, 6);
  const int lane = threadIdx.x % WARP;
  for (int i = 0; i < 4; i++) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++) {
      const float left = half_of(bf16, lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2], k % 2);
      d[i] += left * half_of(bf16, lanes[column * 4 + k % 8 / 2][4 + k / 8], k % 2);
    }
  }
}

unsigned add_pairs(bool bf16, unsigned a, unsigned b) {
  unsigned sums = 0;
  for (int i = 0; i < 2; i++) {
    const float sum = half_of(bf16, a, i) + half_of(bf16, b, i);
    const unsigned bits = __float_as_uint(sum);
    sums |= (bf16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : float_to_fp16(sum)) << 16 * i;
  }
  return sums;
}

// The CPU kernels' portable conversions, which are tested on every bit pattern.
float fp16_to_float(unsigned short bits) {
  const zoo::Fp16 halves[zoo::LANES] = {{bits}};
  return zoo::load(halves)[0];
}

unsigned short float_to_fp16(float x) {
  zoo::Fp16 halves[zoo::LANES];
  zoo::store(halves, zoo::splat(x));
  return halves[0].bits;
}

// Runs the blocks from `first_block` on. Returns what went wrong, or null.
extern "C" const char* run_grid(void (*entry)(const void*), const void* args, const unsigned* grid, long threads,
                                long shared_bytes, long order, long first_block) {
  if (!stacks) {
    stacks =
        (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  if (!failure.empty()) ASAN_UNPOISON_MEMORY_REGION(stacks, MAX_THREADS * STACK_BYTES);  // frames that never returned
  failure.clear();
  shuffler.seed(0);
  kernel = entry, arguments = args;
  gridDim = {grid[0], grid[1], grid[2]}, blockDim = {unsigned(threads), 1, 1};
  for (const long index : ordered(long(grid[0]) * grid[1] * grid[2] - first_block, order)) {
    const long block = first_block + index;
    blockIdx = {unsigned(block % grid[0]), unsigned(block / grid[0] % grid[1]), unsigned(block / grid[0] / grid[1])};
    run_block(threads, shared_bytes, order);
    if (!failure.empty()) return failure.c_str();
  }
  return nullptr;
}
