#include "types.h"

#include <ATen/ops/scalar_tensor.h>

#include <array>
#include <optional>

namespace outrigger {
namespace {

using c10d::ReduceOp;

std::optional<Carrier> arithmetic_carrier(at::ScalarType type) {
    switch (type) {
    case at::kFloat: return {{OUTRIGGER_FLOAT32, 1}};
    case at::kDouble: return {{OUTRIGGER_FLOAT64, 1}};
    case at::kHalf: return {{OUTRIGGER_FLOAT16, 1}};
    case at::kBFloat16: return {{OUTRIGGER_BFLOAT16, 1}};
    case at::kChar: return {{OUTRIGGER_INT8, 1}};
    case at::kShort: return {{OUTRIGGER_INT16, 1}};
    case at::kInt: return {{OUTRIGGER_INT32, 1}};
    case at::kLong: return {{OUTRIGGER_INT64, 1}};
    case at::kBool:
    case at::kByte: return {{OUTRIGGER_UINT8, 1}};
    case at::kUInt16: return {{OUTRIGGER_UINT16, 1}};
    case at::kUInt32: return {{OUTRIGGER_UINT32, 1}};
    case at::kUInt64: return {{OUTRIGGER_UINT64, 1}};
    case at::kComplexHalf: return {{OUTRIGGER_FLOAT16, 2}};
    case at::kComplexFloat: return {{OUTRIGGER_FLOAT32, 2}};
    case at::kComplexDouble: return {{OUTRIGGER_FLOAT64, 2}};
    default: return {};
    }
}

constexpr outrigger_op_t NONE{};

// The library's operator for each kind of type. A sum of bools as bytes could be neither 0 nor 1,
// and would wrap to false on 256 ranks.
struct Operators {
    const char* name;
    outrigger_op_t floating, integer, boolean, complex;
};

// In the order of ReduceOp::RedOpType.
constexpr std::array<Operators, 9> OPERATORS{{
    {"SUM", OUTRIGGER_SUM, OUTRIGGER_SUM, OUTRIGGER_LOR, OUTRIGGER_SUM},
    {"AVG", OUTRIGGER_AVG, OUTRIGGER_AVG, NONE, OUTRIGGER_AVG},
    {"PRODUCT", OUTRIGGER_PROD, OUTRIGGER_PROD, OUTRIGGER_LAND, NONE},
    {"MIN", OUTRIGGER_MIN, OUTRIGGER_MIN, OUTRIGGER_LAND, NONE},
    {"MAX", OUTRIGGER_MAX, OUTRIGGER_MAX, OUTRIGGER_LOR, NONE},
    {"BAND", NONE, OUTRIGGER_BAND, OUTRIGGER_LAND, NONE},
    {"BOR", NONE, OUTRIGGER_BOR, OUTRIGGER_LOR, NONE},
    {"BXOR", NONE, OUTRIGGER_BXOR, OUTRIGGER_LXOR, NONE},
    {"PREMUL_SUM", OUTRIGGER_SUM, NONE, NONE, OUTRIGGER_SUM},
}};

}  // namespace

Carrier carrier(at::ScalarType type) {
    std::optional<Carrier> known = arithmetic_carrier(type);
    return known ? *known : Carrier{OUTRIGGER_UINT8, c10::elementSize(type)};
}

Reduction::Reduction(at::ScalarType type, const ReduceOp& wanted) {
    TORCH_CHECK_VALUE(wanted.op_ < OPERATORS.size(), "there is no such ReduceOp");
    const Operators& row = OPERATORS[wanted.op_];
    op = !arithmetic_carrier(type)   ? NONE
         : c10::isFloatingType(type) ? row.floating
         : c10::isComplexType(type)  ? row.complex
         : type == at::kBool         ? row.boolean
                                     : row.integer;
    TORCH_CHECK_VALUE(op != NONE, "outrigger cannot reduce torch.", c10::getDtypeNames(type).first,
                      " with ReduceOp.", row.name);
    if (wanted.op_ != ReduceOp::PREMUL_SUM) return;
    auto* given = dynamic_cast<c10d::NCCLPreMulSumSupplement*>(wanted.supplement_.get());
    TORCH_CHECK_VALUE(given, "ReduceOp.PREMUL_SUM needs a factor");
    factor = given->tensor_factor.defined() ? given->tensor_factor.reshape({})
                                            : at::scalar_tensor(given->double_factor, at::kDouble);
}

void Reduction::combine(at::Tensor& total, const at::Tensor& other) const {
    switch (op) {
    case OUTRIGGER_SUM: total.add_(other); break;
    case OUTRIGGER_PROD: total.mul_(other); break;
    case OUTRIGGER_MIN: total.copy_(total.minimum(other)); break;
    case OUTRIGGER_MAX: total.copy_(total.maximum(other)); break;
    case OUTRIGGER_BAND:
    case OUTRIGGER_LAND: total.bitwise_and_(other); break;
    case OUTRIGGER_BOR:
    case OUTRIGGER_LOR: total.bitwise_or_(other); break;
    case OUTRIGGER_BXOR:
    case OUTRIGGER_LXOR: total.bitwise_xor_(other); break;
    default: TORCH_CHECK_VALUE(false, "ReduceOp.AVG takes one tensor on each rank");
    }
}

}  // namespace outrigger
