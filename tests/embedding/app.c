/* app PACK QUERY TEXT...: embeds the texts if the query is empty, and else reranks. It prints the values and counts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "qnn_llama.h"

#define EXPECT(condition)                                                                    \
    if (!(condition)) {                                                                      \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, qnn_llama_last_error()); \
        exit(1);                                                                             \
    }

int main(int argc, char **argv) {
    const char *const *texts = (const char *const *)argv + 3;
    size_t count = (size_t)argc - 3, size = count;
    qnn_llama_model *model;
    qnn_llama_session *session;
    char *json;
    EXPECT(!qnn_llama_model_load(argv[1], NULL, &model));
    EXPECT(qnn_llama_session_open(model, NULL, &session) == QNN_LLAMA_USAGE);
    EXPECT(!qnn_llama_model_info(model, &json));
    if (!*argv[2]) size *= strtoul(strchr(strstr(json, "\"dimensions\""), ':') + 1, NULL, 10);
    qnn_llama_free(json);

    float *values = malloc(size * sizeof *values);
    if (*argv[2]) {
        EXPECT(qnn_llama_embed(model, texts, count, NULL, values, size, NULL) == QNN_LLAMA_USAGE);
        EXPECT(!qnn_llama_rerank(model, argv[2], texts, count, NULL, values, &json));
    } else {
        EXPECT(qnn_llama_embed(model, texts, count, NULL, values, size - 1, NULL) == QNN_LLAMA_USAGE);
        EXPECT(!qnn_llama_embed(model, texts, count, "{\"prompt_name\": \"query\"}", values, size, &json));
    }
    for (size_t at = 0; at < size; at++) printf("%c%.9g", at ? ',' : '[', (double)values[at]);
    printf("]\n%s\n", json);
    qnn_llama_free(json);
    free(values);
    qnn_llama_model_close(model);
    return 0;
}
