#include "worker.h"
namespace zoo {
void run(const ConvArgs&, const Worker&) {}
}
