// A libcuda that only prints what it is asked, with the signatures of cuda.h. It shows what arrives
// on the far side of cuda-bindings.
#include <cstdio>
#include <cstring>

namespace {

thread_local int contexts = 0;
void *const CONTEXT = (void*)0xc0, *const MODULE = (void*)0xd0, *const FUNCTION = (void*)0xf0;
constexpr int INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500;

int init(unsigned flags) { return flags; }
int version(int* out) { return *out = 13000, 0; }
int device_get(int* device, int ordinal) { return *device = 10 + ordinal, 0; }
int retain(void** context, int device) { return std::printf("retain %d\n", device), *context = CONTEXT, 0; }
int push(void* context) { return context == CONTEXT ? (contexts++, 0) : INVALID_CONTEXT; }
int pop(void** context) { return *context = CONTEXT, std::printf("pop to %d\n", --contexts), 0; }

int load(void** module, const void* image) {
  std::printf("load %.3s\n", (const char*)image + 1);
  return *module = MODULE, contexts ? 0 : INVALID_CONTEXT;
}

int get_function(void** function, void* module, const char* name) {
  std::printf("function %s\n", name);
  return *function = FUNCTION, module == MODULE ? 0 : INVALID_VALUE;
}

int launch(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y, unsigned block_z,
           unsigned shared, void* stream, void** parameters, void** extra) {
  if (!contexts) return INVALID_CONTEXT;
  if (function != FUNCTION || extra || x == 0) return INVALID_VALUE;
  const long long* args = (const long long*)parameters[0];
  std::printf("launch grid %u %u %u block %u %u %u shared %u stream %zu args %lld %lld %lld %lld\n", x, y, z, threads,
              block_y, block_z, shared, (size_t)stream, args[0], args[1], args[2], args[3]);
  return 0;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long long, int*) {
  const struct {
    const char* name;
    void* address;
  } table[] = {{"cuInit", (void*)init},
               {"cuDriverGetVersion", (void*)version},
               {"cuDeviceGet", (void*)device_get},
               {"cuDevicePrimaryCtxRetain", (void*)retain},
               {"cuCtxPushCurrent", (void*)push},
               {"cuCtxPopCurrent", (void*)pop},
               {"cuModuleLoadData", (void*)load},
               {"cuModuleGetFunction", (void*)get_function},
               {"cuLaunchKernel", (void*)launch}};
  for (const auto& entry : table) {
    if (std::strcmp(entry.name, name) == 0) return *address = entry.address, 0;
  }
  return *address = nullptr, NOT_FOUND;
}
