/* A stand-in for a phone's libcdsprpc.so, with which the real plugin's allocator runs. Some phones lack ATTR2. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST = 4096 };
static struct { void *address; int descriptor, size; } blocks[MOST];

static int find(void *address) {
    for (int at = 0; at < MOST; at++)
        if (blocks[at].address == address) return at;
    abort();
}

void *rpcmem_alloc(int heap, unsigned flags, int size) {
    int at = find(NULL), descriptor = memfd_create("rpcmem", 0);
    const char *limit = getenv("RPCMEM_BLOCKS");
    if ((limit && at >= atoi(limit)) || ftruncate(descriptor, size)) return NULL;
    blocks[at].descriptor = descriptor;
    blocks[at].size = size;
    return blocks[at].address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
}

int rpcmem_to_fd(void *address) { return blocks[find(address)].descriptor; }

void rpcmem_free(void *address) {
    int at = find(address);
    munmap(address, blocks[at].size);
    close(blocks[at].descriptor);
    blocks[at].address = NULL;
}

#ifdef ATTR2
void remote_register_buf_attr2(void *address, size_t size, int descriptor, int attributes) {}
#endif
