#include "worker.h"
namespace zoo {
void run(const AttendArgs&, const Worker&) {}
}
