// Ceilings for moving scattered blocks between two 1 GiB pools. Prints one JSON line.
//
// Usage: ceiling raw-tcp|memcpy BLOCK_BYTES BLOCKS THREADS SECONDS
//
// Each thread has a request of its own in flight. raw-tcp is blocking writev and readv between two
// processes, with a loopback connection for each thread and one byte to acknowledge each request.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define POOL_BYTES ((size_t)1 << 30)
#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_REQUESTS ((size_t)1 << 22)
#define MAX_THREADS 2
#define MAX_VECTORS 1024
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

struct lane {
    size_t index, requests;
    int sending, receiving;
    double *latencies;
    pthread_t thread;
};

static struct lane lanes[MAX_THREADS];
static size_t block_bytes, blocks, rows, threads;
static uint32_t *source_ids, *destination_ids;
static char *source, *destination;
static double seconds;
static bool over_tcp;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static char *reserve_pool(void) {
    char *pool = aligned_alloc(HUGE_PAGE, POOL_BYTES);
    CHECK(pool && madvise(pool, POOL_BYTES, MADV_HUGEPAGE) == 0);
    return pool;
}

static uint64_t source_word(size_t index) {
    return (index + 1) * 0x9e3779b97f4a7c15u | 0x0101010101010101u;
}

static uint32_t *shuffled(size_t count) {
    uint32_t *ids = calloc(count, sizeof *ids);
    CHECK(ids);
    for (size_t next = 0; next < count; next++) {
        size_t place = (size_t)random() % (next + 1);
        ids[next] = ids[place];
        ids[place] = (uint32_t)next;
    }
    return ids;
}

// Where the ids of a lane's request start.
static size_t first_of(const struct lane *lane, size_t request) {
    return (request * threads + lane->index) % rows * blocks;
}

// Sends or receives one request. False at the end of the stream.
static bool stream(ssize_t (*transfer)(int, const struct iovec *, int), int socket, char *pool,
                   const uint32_t *ids) {
    struct iovec vectors[MAX_VECTORS];
    for (size_t block = 0; block < blocks;) {
        struct iovec *next = vectors, *end = vectors;
        while (block < blocks && end < vectors + MAX_VECTORS)
            *end++ = (struct iovec){pool + ids[block++] * block_bytes, block_bytes};
        while (next < end) {
            ssize_t result = transfer(socket, next, (int)(end - next));
            CHECK(result >= 0);
            if (result == 0) return false;
            size_t moved = (size_t)result;
            for (; next < end && moved >= next->iov_len; next++) moved -= next->iov_len;
            if (moved > 0)
                *next = (struct iovec){(char *)next->iov_base + moved, next->iov_len - moved};
        }
    }
    return true;
}

static void *receive_requests(void *argument) {
    struct lane *lane = argument;
    while (stream(readv, lane->receiving, destination,
                  destination_ids + first_of(lane, lane->requests))) {
        CHECK(write(lane->receiving, "k", 1) == 1);
        lane->requests++;
    }
    return NULL;
}

static void *send_requests(void *argument) {
    struct lane *lane = argument;
    size_t requests = 0;
    double start = now(), began = start;
    do {
        const uint32_t *from = source_ids + first_of(lane, requests);
        const uint32_t *to = destination_ids + first_of(lane, requests);
        char answer;
        if (over_tcp)
            CHECK(stream(writev, lane->sending, source, from) &&
                  read(lane->sending, &answer, 1) == 1);
        else
            for (size_t block = 0; block < blocks; block++)
                memcpy(destination + to[block] * block_bytes, source + from[block] * block_bytes,
                       block_bytes);
        double ended = now();
        lane->latencies[requests++] = ended - began;
        began = ended;
    } while (began - start < seconds && requests < MAX_REQUESTS);
    lane->requests = requests;
    return NULL;
}

static void on_each_lane(void *(*work)(void *)) {
    for (size_t i = 0; i < threads; i++)
        CHECK(pthread_create(&lanes[i].thread, NULL, work, &lanes[i]) == 0);
    for (size_t i = 0; i < threads; i++) pthread_join(lanes[i].thread, NULL);
}

static bool has_landed(size_t first) {
    size_t words = block_bytes / sizeof(uint64_t);
    for (size_t block = first; block < first + blocks; block++) {
        const uint64_t *landed = (uint64_t *)destination + destination_ids[block] * words;
        for (size_t word = 0; word < words; word++)
            if (landed[word] != source_word(source_ids[block] * words + word)) return false;
    }
    return true;
}

static bool verify(void) {
    for (const struct lane *lane = lanes; lane < lanes + threads; lane++) {
        if (lane->requests == 0) return false;
        // Later requests repeat these.
        for (size_t request = 0; request < lane->requests && request * threads < rows; request++)
            if (!has_landed(first_of(lane, request))) return false;
    }
    return true;
}

static void connect_lane(struct lane *lane) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int on = 1, listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, name, length) && !listen(listener, 1));
    CHECK(!getsockname(listener, name, &length));
    lane->sending = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!connect(lane->sending, name, length));
    CHECK((lane->receiving = accept(listener, NULL, NULL)) >= 0);
    CHECK(!setsockopt(lane->sending, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    CHECK(!setsockopt(lane->receiving, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    close(listener);
}

// The child writes to each lane once its pool is resident, and exits with 0 if it has verified.
static pid_t start_receiver(void) {
    for (size_t i = 0; i < threads; i++) connect_lane(&lanes[i]);
    pid_t child = fork();
    CHECK(child >= 0);
    for (size_t i = 0; i < threads; i++) close(child ? lanes[i].receiving : lanes[i].sending);
    if (child) return child;
    memset(destination, 0xfe, POOL_BYTES);
    for (size_t i = 0; i < threads; i++) CHECK(write(lanes[i].receiving, "r", 1) == 1);
    on_each_lane(receive_requests);
    exit(!verify());
}

static bool stop_receiver(pid_t child) {
    int status;
    for (size_t i = 0; i < threads; i++) close(lanes[i].sending);
    return waitpid(child, &status, 0) == child && status == 0;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static bool parse(int count, char **arguments) {
    if (count != 6) return false;
    over_tcp = strcmp(arguments[1], "raw-tcp") == 0;
    block_bytes = strtoul(arguments[2], NULL, 10);
    blocks = strtoul(arguments[3], NULL, 10);
    threads = strtoul(arguments[4], NULL, 10);
    seconds = strtod(arguments[5], NULL);
    rows = block_bytes && blocks ? POOL_BYTES / block_bytes / blocks : 0;
    return (over_tcp || strcmp(arguments[1], "memcpy") == 0) && block_bytes % 8 == 0 &&
           threads >= 1 && threads <= MAX_THREADS && rows >= threads && rows % threads == 0;
}

int main(int count, char **arguments) {
    if (!parse(count, arguments)) {
        fputs("usage: ceiling raw-tcp|memcpy BLOCK_BYTES BLOCKS 1|2 SECONDS\n", stderr);
        return 2;
    }
    source_ids = shuffled(POOL_BYTES / block_bytes);
    destination_ids = shuffled(POOL_BYTES / block_bytes);
    source = reserve_pool();
    destination = reserve_pool();
    for (size_t i = 0; i < threads; i++) {
        lanes[i] = (struct lane){.index = i, .latencies = calloc(MAX_REQUESTS, sizeof(double))};
        CHECK(lanes[i].latencies);
    }
    pid_t receiver = over_tcp ? start_receiver() : 0;
    if (!over_tcp) memset(destination, 0xfe, POOL_BYTES);
    for (size_t i = 0; i < POOL_BYTES / 8; i++) ((uint64_t *)source)[i] = source_word(i);
    char ready;
    for (size_t i = 0; over_tcp && i < threads; i++) CHECK(read(lanes[i].sending, &ready, 1) == 1);

    double start = now();
    on_each_lane(send_requests);
    double elapsed = now() - start;
    bool verified = over_tcp ? stop_receiver(receiver) : verify();

    size_t samples = lanes[0].requests, bytes = 0;
    for (size_t i = 0; i < threads; i++) bytes += lanes[i].requests * blocks * block_bytes;
    double *latencies = lanes[0].latencies;
    qsort(latencies, samples, sizeof *latencies, ascending);
    printf("{\"gb_per_s\": %.4f, \"p50_us\": %.3f, \"p99_us\": %.3f, \"verified\": %s}\n",
           (double)bytes / elapsed / 1e9, latencies[samples / 2] * 1e6,
           latencies[samples * 99 / 100] * 1e6, verified ? "true" : "false");
    return !verified;
}
