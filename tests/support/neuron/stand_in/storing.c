/* The stored form of a network, and the cache files that hold it. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "stand_in.h"

typedef struct {
    uint64_t checksum; /* of everything after it */
    uint32_t version, relaxed, operand_count, operation_count, input_count, output_count;
} Header;

/* Every step is invertible, so a change within one word always changes the result. */
uint64_t checksum(const void *data, size_t size) {
    uint64_t sum = size + 1;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (size - at >= 8) memcpy(&word, (const uint8_t *)data + at, 8);
        else memcpy(&word, (const uint8_t *)data + at, size - at);
        sum = (sum ^ word) * 0x9e3779b97f4a7c15u;
        sum ^= sum >> 29;
    }
    return sum;
}

/* Pieces are aligned so that they can be used where they lie. */
typedef struct {
    uint8_t *bytes; /* NULL while only measuring */
    size_t at;
} Cursor;

static void *take(Cursor *cursor, size_t size) {
    void *piece = cursor->bytes ? cursor->bytes + cursor->at : NULL;
    cursor->at += (size + 7) / 8 * 8;
    return piece;
}

static void put(Cursor *cursor, const void *data, size_t size) {
    void *piece = take(cursor, size);
    if (piece && size) memcpy(piece, data, size);
}

static size_t scale_bytes(const Operand *operand) {
    return operand->shape[operand->channel_axis] * sizeof(float);
}

static void write_graph(Cursor *cursor, const Graph *graph) {
    Header header = {0, store_version(), graph->relaxed, graph->operand_count,
                     graph->operation_count, graph->input_count, graph->output_count};
    put(cursor, &header, sizeof header);
    put(cursor, graph->inputs, graph->input_count * sizeof(uint32_t));
    put(cursor, graph->outputs, graph->output_count * sizeof(uint32_t));
    put(cursor, graph->order, graph->operation_count * sizeof(uint32_t));
    for (uint32_t i = 0; i < graph->operand_count; i++) {
        const Operand *operand = &graph->operands[i];
        uint32_t constant = operand->value != NULL;
        put(cursor, operand, offsetof(Operand, channel_scales)); /* up to its pointers */
        put(cursor, &constant, sizeof constant);
        if (constant) put(cursor, operand->value, byte_count(operand));
        if (operand->channel_scales) put(cursor, operand->channel_scales, scale_bytes(operand));
    }
    for (uint32_t i = 0; i < graph->operation_count; i++) {
        const Operation *operation = &graph->operations[i];
        uint32_t fields[] = {operation->code, operation->output, operation->input_count};
        put(cursor, fields, sizeof fields);
        put(cursor, operation->inputs, operation->input_count * sizeof(uint32_t));
    }
}

/* Trusts the bytes: they were just written, or have passed their checksum. */
static void read_graph(Network *network) {
    Cursor *cursor = &(Cursor){network->bytes, 0};
    const Header *header = take(cursor, sizeof *header);
    Graph *graph = &network->graph;
    *graph = (Graph){.operand_count = header->operand_count,
                     .operation_count = header->operation_count,
                     .input_count = header->input_count,
                     .output_count = header->output_count,
                     .relaxed = header->relaxed};
    graph->inputs = take(cursor, graph->input_count * sizeof(uint32_t));
    graph->outputs = take(cursor, graph->output_count * sizeof(uint32_t));
    graph->order = take(cursor, graph->operation_count * sizeof(uint32_t));
    graph->operands = allocate(graph->operand_count, sizeof(Operand));
    for (uint32_t i = 0; i < graph->operand_count; i++) {
        Operand *operand = &graph->operands[i];
        size_t size = offsetof(Operand, channel_scales);
        memcpy(operand, take(cursor, size), size);
        const uint32_t *constant = take(cursor, sizeof *constant);
        if (*constant) operand->value = take(cursor, byte_count(operand));
        if (operand->type == TENSOR_PER_CHANNEL)
            operand->channel_scales = take(cursor, scale_bytes(operand));
    }
    graph->operations = allocate(graph->operation_count, sizeof(Operation));
    for (uint32_t i = 0; i < graph->operation_count; i++) {
        const uint32_t *fields = take(cursor, 3 * sizeof *fields);
        graph->operations[i] = (Operation){(int32_t)fields[0], fields[1], fields[2],
                                           take(cursor, fields[2] * sizeof(uint32_t))};
    }
}

static uint64_t body_checksum(const uint8_t *bytes, size_t size) {
    return checksum(bytes + sizeof(uint64_t), size - sizeof(uint64_t));
}

void pack_network(const Graph *graph, Network *network) {
    Cursor measure = {NULL, 0};
    write_graph(&measure, graph);
    network->size = measure.at;
    network->bytes = allocate(network->size, 1);
    write_graph(&(Cursor){network->bytes, 0}, graph);
    ((Header *)network->bytes)->checksum = body_checksum(network->bytes, network->size);
    read_graph(network);
}

Condition load_network(const void *bytes, size_t size, Network *network) {
    Header header;
    if (size < sizeof header) return DAMAGED;
    memcpy(&header, bytes, sizeof header);
    if (header.checksum != body_checksum(bytes, size)) return DAMAGED;
    if (header.version != store_version()) return OTHER_VERSION;
    network->bytes = duplicate(bytes, size);
    network->size = size;
    read_graph(network);
    return INTACT;
}

/* A missing, damaged or outdated file is a miss. */
bool read_cache(const char *file, Network *network) {
    struct stat status;
    FILE *stream = stat(file, &status) ? NULL : fopen(file, "rb");
    if (!stream) return false;
    void *bytes = allocate(status.st_size, 1);
    size_t size = fread(bytes, 1, status.st_size, stream);
    fclose(stream);
    bool hit = load_network(bytes, size, network) == INTACT;
    free(bytes);
    return hit;
}

/* A failed or partial write only costs a later miss. */
void write_cache(const char *file, const Network *network) {
    FILE *stream = fopen(file, "wb");
    if (!stream) return;
    fwrite(network->bytes, 1, network->size, stream);
    fclose(stream);
}

void free_network(Network *network) {
    free(network->graph.operands);
    free(network->graph.operations);
    free(network->bytes);
}
