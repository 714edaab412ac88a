#include "worker.h"
namespace zoo {
void run(const GroupNormArgs&, const Worker&) {}
}
