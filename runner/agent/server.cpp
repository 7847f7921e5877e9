#include "server.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "model.h"
#include "sampler.h"

namespace agent {
namespace {

constexpr uint32_t kMagic = 0x47414C51;  // "QLAG"
constexpr uint32_t kVersion = 1;
constexpr size_t kMaxMessage = size_t{1} << 30;
constexpr size_t kMaxCaches = 256;

enum Request : uint32_t { kLoad = 1, kStep, kRead, kReset, kWrite, kClose };
enum Status : uint32_t { kOk, kRefused, kFailed };

struct Header {
  uint32_t magic, serial, kind, size;
};

class Stopwatch {
 public:
  // A reply that begins with the seconds since the start.
  Bytes reply() const {
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    Bytes message;
    append(message, &seconds, 1);
    return message;
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class Server {
 public:
  Bytes answer(uint32_t kind, Reader reader) {
    if (kind == kLoad) return load(reader);
    require(kind >= kStep && kind <= kClose, "unknown request");
    require(model_.has_value(), "no model is loaded");
    const uint32_t id = reader.u32();
    if (kind == kStep) return run(id, Step::read(reader, model_->description().vocabulary));
    if (kind == kRead) return read(id, reader);
    if (kind == kReset) reset(id, reader);
    if (kind == kWrite) write(id, reader);
    if (kind == kClose) {
      reader.finish();
      caches_.erase(id);
    }
    return {};
  }

 private:
  struct Span {
    Cache& cache;
    uint32_t lane, length;
    size_t size;
  };

  Bytes load(Reader& reader) {
    require(!model_, "a model is loaded already");
    const Stopwatch stopwatch;
    model_.emplace(Description::read(reader));
    return stopwatch.reply();
  }

  Bytes run(uint32_t id, const Step& step) {
    const Stopwatch stopwatch;
    const size_t vocabulary = model_->description().vocabulary;
    model_->find_graph(step);
    require(step.pick || step.rows.size() * vocabulary * sizeof(float) < kMaxMessage,
            "too many logits are wanted");
    std::vector<float> logits = model_->run(step, prepared_cache(id, step));
    std::vector<uint32_t> tokens;
    if (step.pick) tokens = pick_tokens(logits.data(), vocabulary, step);
    Bytes reply = stopwatch.reply();
    step.pick ? append(reply, tokens.data(), tokens.size()) : append(reply, logits.data(), logits.size());
    return reply;
  }

  // With the step's moves done, and laid out for its window.
  Cache& prepared_cache(uint32_t id, const Step& step) {
    const auto found = caches_.find(id);
    if (found == caches_.end()) return new_cache(id, step.slots, step.origin());
    Cache& cache = found->second;
    for (const Move& move : step.moves) {
      require(std::max(move.from, move.to) < cache.slots(), "a move lies outside the cache");
    }
    for (const Move& move : step.moves) cache.copy_entry(move.from, move.to);
    if (cache.slots() != step.slots || cache.origin() != step.origin()) {
      cache = cache.laid_out(step.slots, step.origin(), step.length);
    }
    return cache;
  }

  Cache& new_cache(uint32_t id, uint32_t slots, uint32_t origin) {
    caches_.erase(id);
    require(caches_.size() < kMaxCaches, "256 sessions are open already. Close one");
    return caches_.try_emplace(id, model_->description(), slots, origin).first->second;
  }

  void reset(uint32_t id, Reader& reader) {
    const uint32_t slots = reader.u32(), origin = reader.u32();
    reader.finish();
    require(model_->has_context(slots) && origin <= slots, "no graph has such a window");
    new_cache(id, slots, origin);
  }

  Bytes read(uint32_t id, Reader& reader) {
    const Span span = read_span(id, reader);
    reader.finish();
    Bytes entries(span.size);
    span.cache.fetch(span.lane, 0, span.length, entries.data(), span.length);
    return entries;
  }

  void write(uint32_t id, Reader& reader) {
    const Span span = read_span(id, reader);
    const Bytes entries = reader.array<uint8_t>();
    reader.finish();
    require(entries.size() == span.size, "the entries aren't of the length given");
    span.cache.store(span.lane, 0, span.length, entries.data(), span.length);
  }

  // The first entries of one lane of a cache.
  Span read_span(uint32_t id, Reader& reader) {
    const Description& model = model_->description();
    const uint32_t lane = reader.u32(), length = reader.u32();
    const auto found = caches_.find(id);
    require(found != caches_.end() && lane < model.lanes.size() && length <= found->second.slots(),
            "the cache has no such entries");
    const size_t size = model.lanes[lane].code_size() * model.kv_heads * model.head_dim * length;
    require(size <= kMaxMessage, "too many entries are wanted");
    return {found->second, lane, length, size};
  }

  std::optional<Model> model_;
  std::map<uint32_t, Cache> caches_;
};

void send(std::FILE* output, uint32_t serial, Status status, const void* body, size_t size) {
  const Header header{kMagic, serial, status, static_cast<uint32_t>(size)};
  std::fwrite(&header, sizeof header, 1, output);
  if (size) std::fwrite(body, 1, size, output);
  std::fflush(output);
}

void send_text(std::FILE* output, uint32_t serial, Status status, const char* text) {
  send(output, serial, status, text, std::strlen(text));
}

// In pieces, so that a false size costs no more memory than the bytes that really come.
bool receive(std::FILE* input, size_t size, Bytes& body) {
  while (body.size() < size) {
    const size_t done = body.size(), piece = std::min<size_t>(size - done, 1 << 16);
    body.resize(done + piece);
    if (std::fread(&body[done], 1, piece, input) != piece) return false;
  }
  return true;
}

}  // namespace

int serve(std::FILE* input, std::FILE* output) {
  Server server;
  send(output, 0, kOk, &kVersion, sizeof kVersion);
  Header header{};
  while (const size_t size = std::fread(&header, 1, sizeof header, input)) {
    Bytes body;
    if (size != sizeof header || header.magic != kMagic || header.size > kMaxMessage ||
        !receive(input, header.size, body)) {
      send_text(output, header.serial, kFailed, "the request isn't a whole frame of at most 1 GiB");
      return 1;
    }
    try {
      const Bytes reply = server.answer(header.kind, Reader(body));
      send(output, header.serial, kOk, reply.data(), reply.size());
    } catch (const Refusal& refusal) {
      send_text(output, header.serial, kRefused, refusal.what());
    } catch (const std::bad_alloc&) {
      send_text(output, header.serial, kRefused, "the device is out of memory. Close a session, or an app");
    } catch (const std::exception& failure) {
      send_text(output, header.serial, kFailed, failure.what());
    }
  }
  return 0;
}

}  // namespace agent
