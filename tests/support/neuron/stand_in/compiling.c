/* Turning a finished model into a network, through the cache if there is one. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "stand_in.h"

/* Float16 tensors make a valid model, but the stand-in plays hardware that lacks them. */
bool is_supported(const Graph *graph, const Operation *operation) {
    return !is_refused(operation->code) && input(graph, operation, 0)->type != TENSOR_FLOAT16 &&
           graph->operands[operation->output].type != TENSOR_FLOAT16;
}

int set_caching(Compilation *compilation, const char *directory, const uint8_t *token) {
    REQUIRE_POINTER(directory);
    REQUIRE_POINTER(token);
    REQUIRE_STATE(!compilation->finish_called, "the compilation is already finished");
    struct stat status;
    REQUIRE(!stat(directory, &status) && S_ISDIR(status.st_mode), "%s is not a directory",
            directory);
    free(compilation->cache_file);
    char *end = compilation->cache_file = allocate(strlen(directory) + 2 * TOKEN_BYTES + 2, 1);
    end += sprintf(end, "%s/", directory);
    for (int i = 0; i < TOKEN_BYTES; i++) end += sprintf(end, "%02x", token[i]);
    return NO_ERROR;
}

int compile(Compilation *compilation, const Graph *graph) {
    for (uint32_t i = 0; i < graph->operand_count; i++) {
        const Operand *operand = &graph->operands[i];
        if (!operand->value) continue;
        REQUIRE(checksum(operand->value, byte_count(operand)) == operand->checksum,
                "constant %u changed or was freed after it was set", i);
    }
    for (uint32_t i = 0; i < graph->operation_count; i++) {
        REQUIRE(graph->operations[i].code != REQUANTIZE || !compilation->lacks_dsp,
                "the extension's device is not among those chosen");
        if (!is_supported(graph, &graph->operations[i])) return OP_FAILED;
    }
    /* Like the real cache, this one believes the token and never looks at the model. */
    const char *file = compilation->cache_file;
    compilation->cache_hit = file && read_cache(file, &compilation->network);
    if (!compilation->cache_hit) {
        pack_network(graph, &compilation->network);
        record_compilation();
        if (file) write_cache(file, &compilation->network);
    }
    compilation->ready = true;
    return NO_ERROR;
}

int check_storable(const Compilation *compilation) {
    REQUIRE_STATE(compilation->ready, "the compilation is not finished");
    REQUIRE_STATE(!compilation->restored, "the compilation was restored");
    REQUIRE_STATE(!compilation->has_had_execution, "an execution was already created");
    /* Not a violation: nothing tells the caller that the cache was hit. */
    return compilation->cache_hit ? BAD_STATE : NO_ERROR;
}
