// A mock of NCCL that uses host memory and named pipes in the working directory. Like NCCL,
// it has no tags and a send blocks until its receive, so misordered calls fail or never return.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace {

struct UniqueId { char text[128]; };
struct Transfer { char* data; size_t bytes; };

std::string pipe_prefix;
int local_rank, rank_count, group_depth;
// The queued transfers, keyed by peer and by whether they are incoming.
std::map<std::pair<int, bool>, std::vector<Transfer>> pending;
std::map<std::string, int> pipes;

int open_pipe(const char* kind, int source, int destination) {
  auto path = pipe_prefix + kind + std::to_string(source) + "-" + std::to_string(destination);
  if (!pipes.count(path)) {
    mkfifo(path.c_str(), 0600);
    pipes[path] = open(path.c_str(), O_RDWR);
  }
  return pipes[path];
}

void transfer_bytes(int pipe, bool is_read, void* data, size_t bytes) {
  for (size_t offset = 0; offset < bytes;) {
    auto* cursor = static_cast<char*>(data) + offset;
    auto result = is_read ? read(pipe, cursor, bytes - offset)
                              : write(pipe, cursor, bytes - offset);
    if (result > 0) offset += result;
  }
}

int flush_transfers() {
  std::vector<std::thread> threads;
  for (auto& [key, transfers] : pending) {
    auto [peer, is_read] = key;
    int source = is_read ? peer : local_rank;
    int destination = is_read ? local_rank : peer;
    int data = open_pipe("data", source, destination);
    int acks = open_pipe("acks", source, destination);
    threads.emplace_back([=, is_read = is_read, transfers = transfers] {
      for (auto [start, bytes] : transfers) {
        size_t sender_bytes = bytes;
        transfer_bytes(data, is_read, &sender_bytes, sizeof sender_bytes);
        if (sender_bytes != bytes) fputs("the calls do not match\n", stderr), abort();
        transfer_bytes(data, is_read, start, bytes);
        transfer_bytes(acks, !is_read, &sender_bytes, 1);
      }
    });
  }
  for (auto& thread : threads) thread.join();
  pending.clear();
  return 0;
}

int enqueue_transfer(void* data, size_t count, int type, int peer, bool is_read) {
  pending[{peer, is_read}].push_back({static_cast<char*>(data), count * (type == 8 ? 8 : 4)});
  return group_depth ? 0 : flush_transfers();
}

template <class T>
int all_reduce(T* input, T* output, size_t count, int type) {
  std::vector<std::vector<T>> inputs(rank_count, std::vector<T>(input, input + count));
  ++group_depth;
  for (int peer = 0; peer < rank_count; ++peer) {
    if (peer == local_rank) continue;
    enqueue_transfer(input, count, type, peer, false);
    enqueue_transfer(inputs[peer].data(), count, type, peer, true);
  }
  --group_depth;
  flush_transfers();
  for (size_t index = 0; index < count; ++index) {
    output[index] = inputs[0][index];
    for (int peer = 1; peer < rank_count; ++peer) output[index] += inputs[peer][index];
  }
  return 0;
}

}  // namespace

extern "C" {
const char* ncclGetErrorString(int result) {
  return result == 6 ? "remote process exited or there was a network error" : "internal error";
}
int ncclGetUniqueId(UniqueId* id) { return sprintf(id->text, "pipe%d", getpid()), 0; }
int ncclCommInitRank(void** comm, int count, UniqueId id, int rank) {
  pipe_prefix = id.text, rank_count = count, local_rank = rank, *comm = &pipe_prefix;
  return fputs("the stand-in has joined\n", stderr), 0;
}
int ncclCommAbort(void*) { return fputs("the communicator was aborted\n", stderr), 0; }
// A file named `async-error-RANK` gives that rank `ncclRemoteError`.
int ncclCommGetAsyncError(void*, int* state) {
  return *state = access(("async-error-" + std::to_string(local_rank)).c_str(), F_OK) ? 0 : 6, 0;
}
int ncclGroupStart() { return ++group_depth, 0; }
int ncclGroupEnd() { return --group_depth ? 0 : flush_transfers(); }
int ncclSend(void* data, size_t count, int type, int peer, void*, void*) {
  return enqueue_transfer(data, count, type, peer, false);
}
int ncclRecv(void* data, size_t count, int type, int peer, void*, void*) {
  return enqueue_transfer(data, count, type, peer, true);
}
int ncclAllReduce(void* input, void* output, size_t count, int type, int, void*, void*) {
  return type == 8 ? all_reduce((double*)input, (double*)output, count, type)
                   : all_reduce((float*)input, (float*)output, count, type);
}
}
