// The device "sim". Each op runs at once, as the CPU's kernel on aliases of the device's memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>
#include <torch/library.h>

#include <random>

namespace {
using c10::IValue, c10::Storage, c10::Stream, at::Tensor;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1), CPU_KEYS(c10::DispatchKey::CPU);
const c10::Device DEVICE(SIM, 0);
thread_local int64_t current_stream = 0;

struct Counters {
  int64_t uploads, uploaded_bytes, downloads, downloaded_bytes, synchronizations, allocated_bytes, peak_bytes;
  std::set<int64_t> streams, pending;
};
// Never destroyed, since tensors may outlive this library's statics.
auto& counters = *new Counters();
auto& mutex = *new std::recursive_mutex();

void issue() {
  std::lock_guard lock(mutex);
  counters.streams.insert(current_stream);
  counters.pending.insert(current_stream);
}
void wait_for(int64_t stream) {
  std::lock_guard lock(mutex);
  counters.synchronizations++;
  counters.pending.erase(stream);
}
void count_transfer(bool up, int64_t bytes) {
  std::lock_guard lock(mutex);
  (up ? counters.uploads : counters.downloads)++;
  (up ? counters.uploaded_bytes : counters.downloaded_bytes) += bytes;
}

// On the device, data_ptr() points to a buffer of 0xFF bytes, and the values follow it. So a read from the host
// fails a test, where an invalid address would end the run.
template <bool on_device>
struct Memory final : c10::DeviceAllocator {
  static inline auto& blocks = *new std::map<const char*, size_t>();
  static size_t decoy(size_t bytes) { return on_device ? (bytes + 63) / 64 * 64 : 0; }
  static char* values(const void* pointer) {
    std::lock_guard lock(mutex);
    auto* address = static_cast<char*>(const_cast<void*>(pointer));
    auto block = blocks.upper_bound(address);
    if (block == blocks.begin()) return nullptr;
    --block;
    return address < block->first + block->second ? address + decoy(block->second) : nullptr;
  }
  static void release(void* start) {
    std::lock_guard lock(mutex);
    counters.allocated_bytes -= on_device * blocks.extract(static_cast<char*>(start)).mapped();
    c10::free_cpu(start);
  }
  c10::DataPtr allocate(size_t bytes) override {
    auto device = on_device ? DEVICE : c10::Device(at::kCPU);
    if (!bytes) return {nullptr, device};
    auto* start = static_cast<char*>(std::memset(c10::alloc_cpu(decoy(bytes) + bytes), 0xFF, decoy(bytes)));
    std::lock_guard lock(mutex);
    blocks[start] = bytes;
    counters.peak_bytes = std::max(counters.peak_bytes, counters.allocated_bytes += on_device * bytes);
    return {start, start, release, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(values(to), values(from), bytes);
  }
  // For torch.accelerator.empty_cache and similar functions, which libraries call.
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
};
using DeviceMemory = Memory<true>;
using PinnedMemory = Memory<false>;
auto* device_memory = new DeviceMemory();
auto* pinned_memory = new PinnedMemory();

void reallocate(const Storage& storage, size_t bytes, const void* source, size_t kept) {
  auto fresh = device_memory->allocate(bytes);
  if (kept) std::memcpy(DeviceMemory::values(fresh.get()), source, kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// As on CUDA, the state is a seed and an offset, so it cannot be swapped with a CPU generator's.
struct Generator final : c10::GeneratorImpl {
  std::array<uint64_t, 2> state{c10::default_rng_seed_val, 0};
  Generator() : GeneratorImpl(DEVICE, SIM_KEYS) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override { set_current_seed(c10::detail::getNonDeterministicRandom()); return state[0]; }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    TORCH_CHECK(given.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(&state, given.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto result = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(result.data_ptr(), &state, sizeof state);
    return result.getIntrusivePtr();
  }
  Generator* clone_impl() const override { auto* copy = new Generator(); copy->state = state; return copy; }
  at::Generator for_next_op() {
    std::lock_guard lock(mutex_);
    uint32_t mixed;
    std::seed_seq{state[0], state[0] >> 32, state[1] += 4}.generate(&mixed, &mixed + 1);
    return at::detail::createCPUGenerator(mixed);
  }
};
auto& default_generator = *new at::Generator(at::make_generator<Generator>());

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  at::Device getDeviceFromPtr(void*) const override { return DEVICE; }
  bool isPinnedPtr(const void* pointer) const override { return PinnedMemory::values(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    reallocate(storage, bytes, DeviceMemory::values(storage.data()), std::min(bytes, storage.nbytes()));
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream stream(int64_t id) { return Stream(Stream::UNSAFE, DEVICE, id); }
  c10::DeviceType type() const override { return SIM; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return DEVICE; }
  void setDevice(c10::Device device) const override { TORCH_CHECK(device.index() <= 0, "invalid device ordinal"); }
  c10::Device exchangeDevice(c10::Device device) const override { setDevice(device); return DEVICE; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  Stream getStream(c10::Device) const override { return stream(current_stream); }
  Stream getDefaultStream(c10::Device) const override { return stream(0); }
  Stream getNewStream(c10::Device, int) const override { static std::atomic<int64_t> last; return stream(++last); }
  Stream exchangeStream(Stream next) const override { return stream(std::exchange(current_stream, next.id())); }
  bool queryStream(const Stream& s) const override {
    std::lock_guard lock(mutex);
    return !counters.pending.contains(s.id());
  }
  void synchronizeStream(const Stream& s) const override { wait_for(s.id()); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    std::lock_guard lock(mutex);
    wait_for(0);
    counters.pending.clear();
  }
  // An event is just its stream's id, plus one since null means "never recorded".
  void record(void** event, const Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    *event = (void*)(s.id() + 1);
  }
  bool queryEvent(void* event) const override { return queryStream(stream(int64_t(event) - 1)); }
  void synchronizeEvent(void* event) const override { wait_for(int64_t(event) - 1); }
  void block(void*, const Stream&) const override {}
  void waitStream(const Stream&, const Stream&) const override {}
};

void take_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}
Tensor tensor_on(Storage storage, const Tensor& like) {
  auto keys = storage.device_type() == SIM ? SIM_KEYS : CPU_KEYS;
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  take_layout(result, like);
  return result;
}

// One op's pairs of (on the device, on the host). What is shared on one side is shared on the other.
struct Aliases {
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> written;
  Storage to_host(const Storage& sim) {
    for (auto& [device, host] : storages) if (device.is_alias_of(sim)) return host;
    c10::DataPtr values(DeviceMemory::values(sim.data()), at::kCPU);
    Storage host({}, sim.nbytes(), std::move(values), c10::GetCPUAllocator(), sim.resizable());
    return storages.emplace_back(sim, host).second;
  }
  Storage to_device(const Storage& cpu) {
    auto found = std::ranges::find_if(storages, [&](auto& pair) { return pair.second.is_alias_of(cpu); });
    auto sim = found != storages.end() ? found->first : Storage({}, 0, device_memory, true);
    if (found == storages.end()) storages.emplace_back(sim, cpu);
    if (DeviceMemory::values(sim.data()) != cpu.data() && sim.nbytes() != cpu.nbytes())  // new, or grown
      reallocate(sim, cpu.nbytes(), cpu.data(), cpu.nbytes());
    return sim;
  }
  Tensor to_device(const Tensor& cpu) {
    return cpu.defined() ? tensor_on(to_device(cpu.storage()), cpu) : cpu;
  }
};

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(schema.name().find("::") + 2);
  const bool copies = name == "copy_", indexes = name == "index" || name.find("index_put") != name.npos;
  bool waits = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !indexes);
  bool works = !name.starts_with("empty") && name != "set_" && name != "resize_" && name != "is_set_to";
  auto* arguments = stack->data() + stack->size() - schema.arguments().size();
  const IValue first = arguments[0];
  const auto* first_alias = schema.arguments()[0].alias_info();
  const bool is_view = first_alias && !first_alias->isWrite();
  if (copies) {
    const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    if (!to.numel()) works = false;
    else if (to.is_cpu() != from.is_cpu()) {
      count_transfer(from.is_cpu(), to.numel() * to.element_size());  // CUDA converts on the source's side
      waits = !arguments[2].toBool() || (to.is_cpu() && !PinnedMemory::values(to.storage().data()));
    }
  }
  Aliases aliases;
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const auto& argument = schema.arguments()[i];
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool is_index = indexes && argument.name() == "indices";
    IValue& value = arguments[i];
    if (value.isDevice()) {
      Guard().setDevice(value.toDevice());
      value = c10::Device(at::kCPU);
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device_type() == SIM, "A tensor on sim cannot take a storage on cpu");
      value = aliases.to_host(value.toStorage());
    } else if (argument.name() == "generator") {
      auto given = value.isNone() ? default_generator : value.toGenerator();
      TORCH_CHECK(given.device().type() == SIM, "Expected a 'sim' device type for generator but found 'cpu'");
      value = given.get<Generator>()->for_next_op();
    } else value = map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) waits = true;
      if (is_index && tensor.is_cpu()) count_transfer(true, tensor.nbytes());
      if (tensor.device().type() != SIM) {
        TORCH_CHECK(copies || is_index || name == "is_set_to" || (!tensor.dim() && !is_written),
                    "Expected all tensors to be on the same device, but found sim:0 and ", tensor.device(),
                    " (", argument.name(), " of ", name, ")");
        return tensor;
      }
      auto host = tensor_on(aliases.to_host(tensor.storage()), tensor);
      if (is_written) aliases.written.emplace_back(tensor, host);
      return host;
    });
  }
  op.redispatchBoxed(CPU_KEYS, stack);
  if (works && !is_view) issue();
  if (waits) wait_for(current_stream);
  for (auto& [sim, cpu] : aliases.written) {  // resize_, set_ and out= change more than values
    auto storage = aliases.to_device(cpu.storage());
    if (!storage.is_alias_of(sim.storage())) sim.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    if (sim.sizes() != cpu.sizes() || sim.strides() != cpu.strides() ||
        sim.storage_offset() != cpu.storage_offset()) take_layout(sim, cpu);
  }
  // A view is an inference tensor if its base is one, whatever the current mode.
  c10::InferenceMode mode(is_view ? first.toTensor().is_inference() : c10::InferenceMode::is_enabled());
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = copies ? first : map_tensors(*result, [&](const Tensor& cpu) {
      for (auto& [sim, host] : aliases.written) if (host.is_same(cpu)) return sim;
      return aliases.to_device(cpu);
    });
}

// Lets `parameter.data = ...` cross between host and device, so that `Module.to` keeps its parameters as on CUDA.
bool can_take_data(const Tensor& self, const Tensor& from) {
  auto is_dense = [](const Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_meta(); };
  auto is_wrapper = [](const Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); };
  return is_dense(self) && is_dense(from) && is_wrapper(self) == is_wrapper(from);
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("_has_compatible_shallow_copy_type", can_take_data); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data);
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) { KERNEL_PRIVATEUSEONE(linear, lower_precision_fp) }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  c10::SetAllocator(SIM, device_memory);
  c10::impl::registerDeviceGuard(SIM, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  // By name, not as a fallback, which would lose to torch's decompositions and count their temporaries.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  module.def("run_on_cpu", [=](const char* op) {
    library->impl(op, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  });
  module.def("default_generator", [] {
    return pybind11::reinterpret_steal<pybind11::object>(THPGenerator_Wrap(default_generator));
  });
  module.def("read", [] {
    std::lock_guard lock(mutex);
    const auto& c = counters;
    return std::tuple(c.uploads, c.uploaded_bytes, c.downloads, c.downloaded_bytes, c.synchronizations,
                      c.allocated_bytes, c.peak_bytes, c.streams, c.pending);
  });
  module.def("reset", [] {
    std::lock_guard lock(mutex);
    counters = {.allocated_bytes = counters.allocated_bytes, .peak_bytes = counters.allocated_bytes};
  });
}
