#include "worker/data/dataset.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <memory>
#include <optional>
#include <system_error>
#include <utility>

#include "worker/base/fail.h"

namespace worker {
namespace {

namespace fs = std::filesystem;
using Bytes = std::vector<std::uint8_t>;

constexpr const char* fashion_mnist_folder = "/usr/share/datasets/fashion-mnist";
constexpr std::int64_t max_file_bytes = 4'000'000'000;
constexpr std::int64_t max_image_side = 4096;

/// A file that may be gzipped.
class DataFile {
 public:
  explicit DataFile(const std::string& path) : file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) fail("{}: {}", path, std::generic_category().message(errno));
  }

  /// Returns fewer bytes only at the end of the file. Memory grows with what arrives, not with what was asked for.
  Bytes read(std::int64_t count) {
    constexpr std::int64_t chunk_bytes = 1 << 20;
    Bytes bytes;
    while (std::ssize(bytes) < count) {
      const std::int64_t start = std::ssize(bytes);
      const std::int64_t wanted = std::min(count - start, chunk_bytes);
      bytes.resize(start + wanted);
      const int got = gzread(file_.get(), bytes.data() + start, static_cast<unsigned>(wanted));
      int status = Z_OK;
      const char* cause = gzerror(file_.get(), &status);  // It begins with the path.
      if (status == Z_ERRNO) fail("{}", cause);
      if (status != Z_OK) fail("{}; the gzip file is truncated or damaged", cause);
      bytes.resize(start + got);
      if (got < wanted) break;
    }
    return bytes;
  }

 private:
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

std::optional<std::string> find_file(const fs::path& folder, const std::string& name) {
  // Some copies of MNIST are named train-images.idx3-ubyte.
  std::string dotted = name;
  if (const std::size_t dash = name.find("-idx"); dash != std::string::npos) dotted[dash] = '.';
  for (const std::string& candidate : {name, name + ".gz", dotted, dotted + ".gz"}) {
    if (fs::exists(folder / candidate)) return (folder / candidate).string();
  }
  return std::nullopt;
}

std::string require_file(const fs::path& folder, const std::string& name) {
  std::optional<std::string> path = find_file(folder, name);
  if (!path) fail("{}: no such file, with or without .gz", (folder / name).string());
  return *std::move(path);
}

struct IdxArray {
  std::array<std::int64_t, 3> shape = {1, 1, 1};
  Bytes values;
};

/// The header is two zero bytes, the value type, the number of dimensions, then each size in 32 bits, big-endian.
IdxArray read_idx(const std::string& path, std::int64_t dimensions) {
  constexpr std::uint8_t unsigned_bytes = 8;
  const auto contents = [](std::int64_t count) { return count == 1 ? "labels" : count == 3 ? "images" : "neither"; };

  DataFile file(path);
  const Bytes header = file.read(4 + 4 * dimensions);
  if (header.size() >= 4) {
    if (header[0] != 0 || header[1] != 0) fail("{}: not an IDX file, which starts with two zero bytes", path);
    if (header[2] != unsigned_bytes) fail("{}: holds IDX type {:#04x}, not unsigned bytes (0x08)", path, header[2]);
    if (header[3] != dimensions) {
      fail("{}: should hold {} ({}-dimensional), but holds {} ({}-dimensional)", path, contents(dimensions), dimensions,
           contents(header[3]), header[3]);
    }
  }
  if (std::ssize(header) < 4 + 4 * dimensions) fail("{}: truncated within the IDX header", path);

  IdxArray array;
  for (std::int64_t axis = 0; axis < dimensions; ++axis) {
    const std::uint8_t* digits = &header[4 + 4 * axis];
    array.shape[axis] = std::int64_t{digits[0]} << 24 | digits[1] << 16 | digits[2] << 8 | digits[3];
  }
  const auto [count, height, width] = array.shape;
  if (count == 0) fail("{}: holds no {}", path, contents(dimensions));
  if (std::min(height, width) < 1 || std::max(height, width) > max_image_side) {
    fail("{}: the header claims images of {} x {}, but a side must be 1 to {}", path, height, width, max_image_side);
  }
  const std::int64_t size_bytes = count * height * width;
  const std::string claim =
      fmt::format("{}: the header claims {} {} ({} bytes)", path, count, contents(dimensions), size_bytes);
  if (size_bytes > max_file_bytes) fail("{}, and the limit is {} bytes", claim, max_file_bytes);

  array.values = file.read(size_bytes + 1);
  if (std::ssize(array.values) < size_bytes) fail("{}, but the file holds only {} bytes", claim, array.values.size());
  if (std::ssize(array.values) > size_bytes) fail("{}, but the file holds more", claim);
  return array;
}

Samples read_idx_pair(const fs::path& folder, const std::string& prefix) {
  const std::string image_path = require_file(folder, prefix + "-images-idx3-ubyte");
  const std::string label_path = require_file(folder, prefix + "-labels-idx1-ubyte");
  IdxArray images = read_idx(image_path, 3);
  IdxArray labels = read_idx(label_path, 1);
  if (images.shape[0] != labels.shape[0]) {
    fail("{} holds {} images, but {} holds {} labels", image_path, images.shape[0], label_path, labels.shape[0]);
  }
  return {{1, images.shape[1], images.shape[2]}, std::move(images.values), std::move(labels.values), label_path};
}

/// A record is a label, then the red, green and blue planes.
Samples read_cifar(const fs::path& folder, const std::vector<std::string>& names) {
  constexpr std::int64_t side = 32;
  constexpr std::int64_t plane_bytes = side * side;
  constexpr std::int64_t record_bytes = 1 + 3 * plane_bytes;
  constexpr std::int64_t max_records = 100'000;
  constexpr std::uint8_t max_label = 9;

  Samples samples{{3, side, side}, {}, {}, folder.string()};
  for (const std::string& name : names) {
    const std::string path = require_file(folder, name);
    const Bytes bytes = DataFile(path).read(max_records * record_bytes + 1);
    const std::int64_t records = std::ssize(bytes) / record_bytes;
    if (std::ssize(bytes) > max_records * record_bytes) fail("{}: more than the limit of {} images", path, max_records);
    if (records == 0 || std::ssize(bytes) % record_bytes != 0) {
      fail("{}: truncated, or not CIFAR-10: it has {} bytes, and each image takes {}", path, bytes.size(),
           record_bytes);
    }
    samples.pixels.resize(samples.pixels.size() + records * 3 * plane_bytes);
    for (std::int64_t index = 0; index < records; ++index) {
      const std::uint8_t* record = &bytes[index * record_bytes];
      if (record[0] > max_label) fail("{}: sample {} has label {}, but CIFAR-10's are 0 to 9", path, index, record[0]);
      std::uint8_t* image = &samples.pixels[samples.count() * 3 * plane_bytes];
      for (std::int64_t channel = 0; channel < 3; ++channel) {
        const std::uint8_t* plane = record + 1 + channel * plane_bytes;
        for (std::int64_t pixel = 0; pixel < plane_bytes; ++pixel) image[3 * pixel + channel] = plane[pixel];
      }
      samples.labels.push_back(record[0]);
    }
  }
  return samples;
}

}  // namespace

void Samples::gather(std::span<const std::uint32_t> chosen, std::span<float> images,
                     std::vector<std::uint8_t>& chosen_labels) const {
  chosen_labels.clear();
  float* next = images.data();
  for (const std::uint32_t index : chosen) {
    const std::uint8_t* image = &pixels[index * extent.size()];
    next = std::transform(image, image + extent.size(), next, [](float value) { return value / 255; });
    chosen_labels.push_back(labels[index]);
  }
}

void Samples::check_labels(std::int64_t classes) const {
  const auto largest = std::ranges::max_element(labels);
  if (*largest >= classes) {
    fail("{}: sample {} has label {}, but the model has {} outputs, for labels 0 to {}", label_source,
         largest - labels.begin(), *largest, classes, classes - 1);
  }
}

std::uint32_t Samples::checksum() const {
  return static_cast<std::uint32_t>(crc32_z(crc32_z(0, pixels.data(), pixels.size()), labels.data(), labels.size()));
}

Dataset read_dataset(const std::string& folder) {
  if (folder.empty() && !fs::is_directory(fashion_mnist_folder)) {
    fail(
        "{0}: no such folder; install the package dataset-fashion-mnist, or give --data DIR. Without root: run "
        "`apt-get download dataset-fashion-mnist && dpkg -x dataset-fashion-mnist_*.deb data`, and give --data data{0}",
        fashion_mnist_folder);
  }
  const fs::path root = folder.empty() ? fashion_mnist_folder : folder;
  if (!fs::is_directory(root)) fail("{}: no such folder; --data takes the folder that holds the data files", folder);

  if (find_file(root, "train-images-idx3-ubyte")) {
    Dataset data{read_idx_pair(root, "train"), read_idx_pair(root, "t10k")};
    if (data.train.extent != data.test.extent) {
      fail("{}: the training images are {} x {}, but the test images are {} x {}", root.string(),
           data.train.extent.height, data.train.extent.width, data.test.extent.height, data.test.extent.width);
    }
    return data;
  }
  if (find_file(root, "data_batch_1.bin")) {
    return {read_cifar(root, {"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin",
                              "data_batch_5.bin"}),
            read_cifar(root, {"test_batch.bin"})};
  }
  fail("{}: holds neither train-images-idx3-ubyte (IDX) nor data_batch_1.bin (CIFAR-10), with or without .gz",
       root.string());
}

}  // namespace worker
