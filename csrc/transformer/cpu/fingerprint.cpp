#include "worker.h"
namespace zoo {
void run(const FingerprintArgs&, const Worker&) {}
}
