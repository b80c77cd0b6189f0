#include "neon.h"
#include "integer_product.h"

const foredraft::IntegerProducts foredraft::kNeonDotprod = kIntegerProducts;
