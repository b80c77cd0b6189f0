#include "neon.h"
#include "integer_product.h"

const foredraft::Multiply foredraft::kNeonDotprod = kIntegerProduct;
