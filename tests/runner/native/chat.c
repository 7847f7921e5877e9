/* Uses the C API as an app would: chat PACK SESSION_FILE. It prints a line of JSON for each result. */
#define _POSIX_C_SOURCE 200112L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "qnn_llama.h"

#define EXPECT(condition)                                                                    \
    if (!(condition)) {                                                                      \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, qnn_llama_last_error()); \
        exit(1);                                                                             \
    }

static const char *const OPTIONS = "{\"max_new_tokens\": 6, \"temperature\": 0.9, \"seed\": 5}";
static qnn_llama_session *session;

static void print_and_free(char *json) {
    puts(json);
    qnn_llama_free(json);
}

static int print_bytes(void *user, const qnn_llama_piece *piece) {
    EXPECT(piece->text[piece->text_size] == 0);
    for (size_t at = 0; at < piece->text_size; at++) fprintf(user, "%02x", (unsigned char)piece->text[at]);
    return 0;
}

static void *interfere(void *unused) {
    EXPECT(qnn_llama_reset(session) == QNN_LLAMA_BUSY);
    qnn_llama_cancel(session);
    return unused;
}

static int cancel_from_another_thread(void *user, const qnn_llama_piece *piece) {
    pthread_t thread;
    EXPECT(piece && !pthread_create(&thread, NULL, interfere, user) && !pthread_join(thread, NULL));
    return 0;
}

int main(int count, char **arguments) {
    qnn_llama_model *model = NULL;
    char *result = NULL;
    EXPECT(count == 3 && strlen(qnn_llama_version()) > 0);
    EXPECT(qnn_llama_model_load("no such pack", NULL, &model) == QNN_LLAMA_MISSING && !model);
    EXPECT(strstr(qnn_llama_last_error(), "no such pack"));
    EXPECT(qnn_llama_session_open(NULL, NULL, &session) == QNN_LLAMA_USAGE && !session);
    EXPECT(qnn_llama_self_test("no such pack", NULL, &result) == QNN_LLAMA_ENGINE && strstr(result, "FAILED"));
    qnn_llama_free(result);
    EXPECT(!setenv("ADSP_LIBRARY_PATH", "/theirs", 1) && !setenv("DSP_LIBRARY_PATH", "/other", 1));
    EXPECT(!qnn_llama_self_test(arguments[1], "{\"skel_folder\": \"/ours\"}", &result) && strstr(result, "PASSED"));
    qnn_llama_free(result);
    EXPECT(!strcmp(getenv("ADSP_LIBRARY_PATH"), "/ours;/theirs") && !strcmp(getenv("DSP_LIBRARY_PATH"), "/ours;/other"));
    EXPECT(!qnn_llama_model_load(arguments[1], NULL, &model));
    EXPECT(!qnn_llama_model_info(model, &result));
    print_and_free(result);
    EXPECT(!qnn_llama_tokenize(model, "ab", &result));
    print_and_free(result);
    EXPECT(!qnn_llama_session_open(model, NULL, &session));
    qnn_llama_model_close(model); /* the session keeps it loaded */

    putchar('"');
    EXPECT(!qnn_llama_chat(session, "Hello", OPTIONS, print_bytes, stdout, &result));
    puts("\"");
    print_and_free(result);
    EXPECT(!qnn_llama_save(session, arguments[2]));
    EXPECT(!qnn_llama_undo(session, &result) && !strcmp(result, "Hello"));
    qnn_llama_free(result);
    EXPECT(!qnn_llama_chat_messages(session, "[{\"role\": \"user\", \"content\": \"Hello\"}]", OPTIONS,
                                    cancel_from_another_thread, NULL, &result));
    print_and_free(result);
    qnn_llama_begin(session);
    qnn_llama_cancel(session);
    EXPECT(!qnn_llama_complete(session, "ab", OPTIONS, NULL, NULL, &result) && strstr(result, "cancelled"));
    qnn_llama_free(result);
    qnn_llama_cancel(session);
    EXPECT(!qnn_llama_complete(session, "ab", OPTIONS, NULL, NULL, &result) && !strstr(result, "cancelled"));
    qnn_llama_free(result);
    EXPECT(!qnn_llama_restore(session, arguments[2]));

    EXPECT(qnn_llama_chat(session, "\xff", NULL, NULL, NULL, &result) == QNN_LLAMA_USAGE && !result);
    EXPECT(qnn_llama_chat(session, NULL, NULL, NULL, NULL, NULL) == QNN_LLAMA_USAGE);
    EXPECT(qnn_llama_complete(session, "a", "{\"heat\": 1}", NULL, NULL, NULL) == QNN_LLAMA_USAGE);
    uint32_t ids[300] = {7};
    EXPECT(qnn_llama_complete_ids(session, ids, 300, NULL, NULL, NULL, NULL) == QNN_LLAMA_CONTEXT_OVERFLOW);
    float logits[288];
    EXPECT(qnn_llama_feed(session, ids, 1, logits, 287) == QNN_LLAMA_USAGE);
    EXPECT(!qnn_llama_feed(session, ids, 1, logits, 288));
    for (int id = 0; id < 288; id++) printf("%c%.9g", id ? ',' : '[', logits[id]);
    puts("]");
    EXPECT(!qnn_llama_session_state(session, &result));
    print_and_free(result);
    qnn_llama_session_close(session);
    return 0;
}
