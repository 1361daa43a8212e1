// Image ops for the CPU twin. On a GPU their images are NCHW, and most CPU kernels take only NHWC.
#pragma once
#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "tensorflow/core/framework/op_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace {

using namespace tensorflow;

// Turns a node's NCHW attributes into NHWC ones. Returns whether it had any.
bool MakeChannelsLast(NodeDef& node) {
  auto& attributes = *node.mutable_attr();
  bool takes_both = absl::StartsWith(node.op(), "BiasAdd");
  if (takes_both || !attributes.count("data_format") || attributes["data_format"].s() != "NCHW") return false;
  attributes["data_format"].set_s("NHWC");
  for (const char* name : {"strides", "ksize", "dilations", "explicit_paddings"}) {
    if (!attributes.count(name)) continue;
    auto& values = *attributes[name].mutable_list()->mutable_i();
    int for_each_axis = values.size() / 4;
    std::rotate(values.begin() + for_each_axis, values.begin() + 2 * for_each_axis, values.end());
  }
  return true;
}

// Turns a float32 convolution into oneDNN's, which is several times faster and takes NCHW as it is.
bool MakeOneDnn(NodeDef& node) {
  static const auto& names = *new std::map<std::string, std::string>{
      {"Conv2D", "_MklNativeConv2D"},
      {"_FusedConv2D", "_MklNativeFusedConv2D"},
      {"Conv2DBackpropFilter", "_MklNativeConv2DBackpropFilter"},
      {"Conv2DBackpropInput", "_MklNativeConv2DBackpropInput"},
  };
  auto& attributes = *node.mutable_attr();
  const OpDef* definition;
  if (!names.count(node.op()) || attributes["T"].type() != DT_FLOAT || attributes["padding"].s() == "EXPLICIT" ||
      !OpRegistry::Global()->LookUpOpDef(names.at(node.op()), &definition).ok()) {
    return false;
  }
  node.set_op(definition->name());
  for (auto attribute = attributes.begin(); attribute != attributes.end();) {
    attribute = FindAttr(attribute->first, *definition) ? std::next(attribute) : attributes.erase(attribute);
  }
  AddDefaultsToNodeDef(*definition, &node);
  attributes["_kernel"].set_s("MklNameChangeOp");
  return true;
}

// Transposes each of the matrices in `from`, tile by tile so that both sides stay in the cache.
template <typename Element>
void TransposeEach(const Tensor& from, Tensor& to, int64_t rows, int64_t columns) {
  const int64_t kTile = 16;
  for (int64_t start = 0, end = from.NumElements(); start < end; start += rows * columns) {
    const Element* source = static_cast<const Element*>(from.data()) + start;
    Element* target = static_cast<Element*>(to.data()) + start;
    for (int64_t first_row = 0; first_row < rows; first_row += kTile) {
      const int64_t last_row = std::min(rows, first_row + kTile);
      for (int64_t column = 0; column < columns; column++) {
        for (int64_t row = first_row; row < last_row; row++) {
          target[column * rows + row] = source[row * columns + column];
        }
      }
    }
  }
}

// The images with the axes before `first_moved_axis` put last: 2 gives NHWC from NCHW, and 3 the reverse.
Tensor Rotated(const Tensor& images, int first_moved_axis) {
  auto lengths = images.shape().dim_sizes();
  int64_t rows = first_moved_axis == 2 ? lengths[1] : lengths[1] * lengths[2];
  int64_t columns = first_moved_axis == 2 ? lengths[2] * lengths[3] : lengths[3];
  std::rotate(lengths.begin() + 1, lengths.begin() + first_moved_axis, lengths.end());
  Tensor result(tsl::cpu_allocator_base(), images.dtype(), TensorShape(lengths));
  switch (DataTypeSize(images.dtype())) {
    case 2: TransposeEach<uint16_t>(images, result, rows, columns); break;
    case 4: TransposeEach<uint32_t>(images, result, rows, columns); break;
    default: TransposeEach<uint64_t>(images, result, rows, columns);
  }
  return result;
}

// An input of an NCHW op, as its NHWC twin needs it. A convolution's second input is about its filter.
Tensor ChannelsLast(const Tensor& input, const std::string& op, size_t index) {
  if (absl::StrContains(op, "Conv") && index == 1) return input;
  if (input.dims() == 4) return Rotated(input, 2);
  if (input.dtype() != DT_INT32 || input.NumElements() != 4) return input;
  Tensor shape(tsl::cpu_allocator_base(), DT_INT32, input.shape());
  auto* lengths = static_cast<int32_t*>(shape.data());
  std::copy_n(static_cast<const int32_t*>(input.data()), 4, lengths);
  std::rotate(lengths + 1, lengths + 2, lengths + 4);
  return shape;
}

}  // namespace
