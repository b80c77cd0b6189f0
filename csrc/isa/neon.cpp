#include "neon.h"
#include "table.h"

const foredraft::KernelTable foredraft::kNeon = kTable;
