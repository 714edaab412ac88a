#include "worker.h"
namespace zoo {
void run(const BiasResidualArgs&, const Worker&) {}
}
