/* What an app does around a chat: app PACK PACK_WITHOUT_FILES DAMAGED_PACK. It prints a line of JSON for each result. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "qnn_llama.h"

#define EXPECT(condition)                                                                    \
    if (!(condition)) {                                                                      \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, qnn_llama_last_error()); \
        exit(1);                                                                             \
    }

static const char *const OPTIONS = "{\"max_new_tokens\": 12, \"temperature\": 0.9, \"seed\": 5}";
static const char *const SYSTEM = "{\"system\": \"Be brief.\"}";
static char *result;

static void print_result(void) {
    puts(result);
    qnn_llama_free(result);
}

static int takes(const char *socs, const char *options, const char *soc) {
    EXPECT(!qnn_llama_check_device(socs, options, &result));
    int same = !strcmp(result, soc);
    qnn_llama_free(result);
    return same;
}

/* Counts the stages that came to their end. */
static int on_progress(void *ended, const char *stage, uint64_t done, uint64_t total) {
    EXPECT(done <= total && !strcmp(stage, *(int *)ended ? "loading" : "checking"));
    *(int *)ended += done == total;
    return 0;
}

static int give_up(void *user, const char *stage, uint64_t done, uint64_t total) {
    return user || stage || done || total;
}

static int write_flipped(void *file, const uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < size; at++) fputc(bytes[at] ^ 0x5a, file);
    return 0;
}

static ptrdiff_t read_flipped(void *file, uint8_t *bytes, size_t size) {
    size = fread(bytes, 1, size < 1000 ? size : 1000, file);
    for (size_t at = 0; at < size; at++) bytes[at] ^= 0x5a;
    return (ptrdiff_t)size;
}

int main(int count, char **arguments) {
    qnn_llama_model *model = NULL;
    qnn_llama_session *first = NULL, *second = NULL;
    EXPECT(count == 4);
    EXPECT(takes("SM8550, SM8650,cpu", "{\"soc\": \"QCS8550\"}", "SM8550"));
    EXPECT(takes("SM8650,cpu", "{\"soc\": \"Tensor G4\"}", "cpu") && takes("SM8650,cpu", NULL, "cpu"));
    EXPECT(qnn_llama_check_device("SM8650,cpu", "{\"allow_cpu\": false}", NULL) == QNN_LLAMA_UNSUPPORTED);
    EXPECT(!qnn_llama_check_device("QCS8550", "{\"soc\": \"SM8550\"}", NULL));
    EXPECT(!qnn_llama_check_device("SM8650-AB", "{\"soc\": \"SM8650\"}", NULL));
    EXPECT(qnn_llama_check_device("8 Gen 3", NULL, NULL) == QNN_LLAMA_USAGE);
    EXPECT(qnn_llama_check_device("SM8650", "{\"soc\": \"s5e9945\"}", NULL) == QNN_LLAMA_UNSUPPORTED);
    puts(qnn_llama_last_error_json());
    EXPECT(!qnn_llama_find_pack(arguments[2], NULL, &result));
    print_result();
    EXPECT(qnn_llama_model_load(arguments[2], NULL, &model) == QNN_LLAMA_MISSING);
    puts(qnn_llama_last_error_json());
    EXPECT(qnn_llama_model_load(arguments[3], NULL, &model) == QNN_LLAMA_DAMAGED);
    puts(qnn_llama_last_error_json());

    int ended = 0;
    EXPECT(qnn_llama_model_load_with_progress(arguments[1], NULL, give_up, NULL, &model) && !model);
    EXPECT(!qnn_llama_model_load_with_progress(arguments[1], NULL, on_progress, &ended, &model) && ended == 2);
    EXPECT(!qnn_llama_session_open(model, SYSTEM, &first) && !qnn_llama_session_open(model, SYSTEM, &second));
    size_t tokens = 0;
    const char *messages =
        "[{\"role\": \"system\", \"content\": \"Be brief.\"}, {\"role\": \"user\", \"content\": \"Hello\"}]";
    EXPECT(!qnn_llama_count_tokens(first, messages, NULL, &tokens));
    printf("%zu\n", tokens);
    EXPECT(!qnn_llama_chat(first, "Hello", OPTIONS, NULL, NULL, &result));
    print_result();
    EXPECT(!qnn_llama_chat(second, "Hello", OPTIONS, NULL, NULL, &result));
    print_result();

    FILE *saved = tmpfile();
    EXPECT(saved && !qnn_llama_save_to(first, write_flipped, saved) && !qnn_llama_trim(model, 1));
    EXPECT(!qnn_llama_chat(first, "More", OPTIONS, NULL, NULL, &result));
    print_result();
    EXPECT(!fseek(saved, 1, SEEK_SET) && qnn_llama_restore_from(second, read_flipped, saved) == QNN_LLAMA_USAGE);
    EXPECT(!fseek(saved, 0, SEEK_SET) && !qnn_llama_restore_from(second, read_flipped, saved));
    EXPECT(!qnn_llama_chat(second, "More", OPTIONS, NULL, NULL, &result));
    print_result();
    qnn_llama_session_close(first);
    qnn_llama_session_close(second);
    qnn_llama_model_close(model);
    return fclose(saved);
}
