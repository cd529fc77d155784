// The one module that is compiled and embedded.
#include "attention.cu"
#include "boundary.cu"
#include "gemm.cu"
#include "matvec.cu"
#include "route.cu"
#include "rows.cu"
#include "shortlist.cu"
