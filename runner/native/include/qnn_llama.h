/* qnn-llama's C API: chat with a pack on a Snapdragon's NPU. Link with -lqnn_llama.
 *
 *     static int print_piece(void *user, const qnn_llama_piece *piece) {
 *         fputs(piece->text, stdout);
 *         return 0;
 *     }
 *
 *     qnn_llama_model *model = NULL;
 *     qnn_llama_session *session = NULL;
 *     if (qnn_llama_model_load("my-pack", NULL, &model) ||
 *         qnn_llama_session_open(model, "{\"system\": \"Be brief.\"}", &session) ||
 *         qnn_llama_chat(session, "Hello", "{\"max_new_tokens\": 200}", print_piece, NULL, NULL))
 *         fprintf(stderr, "%s\n", qnn_llama_last_error());
 *     qnn_llama_session_close(session);
 *     qnn_llama_model_close(model);
 *
 * Text      Strings are UTF-8, and end with a zero byte. Paths are the system's bytes, or on Windows UTF-8.
 * Options   They are JSON objects, with the names of the Python API. NULL, and a null value, stand for the
 *           defaults. An unknown name is refused. So a later release adds options, and fields of results,
 *           without changing a function or a struct's earlier fields.
 * Results   A `char **` receives a string to free with qnn_llama_free, or NULL if the call fails. Pass NULL if
 *           you don't want it.
 * Errors    A function that can fail returns a status, which is 0 on success. After a failure a session is as
 *           it was before the call. No Rust panic leaves the library.
 * Threads   A model may be used from many threads at once; its sessions then take turns on the NPU. A session
 *           takes one call at a time, from any thread: a second one gets QNN_LLAMA_BUSY. qnn_llama_cancel is
 *           the exception, and may come at any time. Don't close a handle while a call is using it. Calls block,
 *           so keep them off a UI thread, and give the thread 1 MB of stack.
 *           A load sets the environment variable ORT_DISABLE_TELEMETRY, and puts the skels' folder first in
 *           ADSP_LIBRARY_PATH and in any DSP_LIBRARY_PATH, unless they are so already. No other thread may use
 *           the environment meanwhile.
 */
#ifndef QNN_LLAMA_H
#define QNN_LLAMA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct qnn_llama_model qnn_llama_model;
typedef struct qnn_llama_session qnn_llama_session;

typedef enum qnn_llama_status {
    QNN_LLAMA_OK = 0,
    QNN_LLAMA_USAGE = 1,            /* An argument, option or input file is wrong. */
    QNN_LLAMA_PACK = 2,             /* The pack is missing, damaged, or made for another chip. */
    QNN_LLAMA_ENGINE = 3,           /* The NPU or its libraries failed. The call may be tried again. */
    QNN_LLAMA_CONTEXT_OVERFLOW = 4, /* The prompt doesn't fit the context. */
    QNN_LLAMA_BUSY = 5,             /* The session is in the middle of another call. */
    QNN_LLAMA_INTERNAL = 6          /* A fault in this library. */
} qnn_llama_status;

/* The cause and remedy of this thread's last failure. It is valid until this thread's next failure. */
const char *qnn_llama_last_error(void);

/* Such as "0.2.0". */
const char *qnn_llama_version(void);

/* Frees a string that a function of this library gave. NULL is fine. */
void qnn_llama_free(char *text);

/* ---- Models ---- */

/* Checks the folder that `qnn-llama pack --for app` made, and loads it onto the NPU. There is no CPU fallback.
 * On x86 it runs Qualcomm's emulator, and needs a pack made with --emulator.
 *
 *     kv_updater        "smart_mask" (the default, and the one that shares its cache with the NPU) or "shift_pointer"
 *     library_folder    Where ONNX Runtime and QNN are. By default beside this library. A process keeps the first
 *                       copies that it loads.
 *     skel_folder       Where QNN's libraries for the DSP are. By default in library_folder.
 *     more_folders      Folders with the pack's other files, if a store delivers it in parts
 *     soc               The chip, such as "SM8650", for a device that doesn't name it
 *     verify            false skips the checksums, which read every file once. Sizes are checked either way.
 *     power             QNN's performance mode during a reply: "burst" (the default), "sustained_high_performance",
 *                       "high_performance", "balanced", "low_balanced", "high_power_saver", "power_saver",
 *                       "low_power_saver" or "extreme_power_saver". It is lowered a second after the last call.
 *     provider_options  Strings for ONNX Runtime's QNN plugin, such as {"rpc_control_latency": "0"}
 */
qnn_llama_status qnn_llama_model_load(const char *pack, const char *options, qnn_llama_model **model);

/* Loads a pack with those options, runs a stored text, and gives one page for a bug report, with none of your text.
 * If the test fails the status is QNN_LLAMA_ENGINE, and `page` is given all the same. Close other models first. */
qnn_llama_status qnn_llama_self_test(const char *pack, const char *options, char **page);

/* A JSON object: name, soc, context, vocabulary, adapters, system, has_template, reads_images,
 * emulated, shared_memory (false if every call copies the cache), load_seconds. */
qnn_llama_status qnn_llama_model_info(const qnn_llama_model *model, char **info);

/* The ids of plain text, as a JSON array. */
qnn_llama_status qnn_llama_tokenize(const qnn_llama_model *model, const char *text, char **ids);

/* The NPU's memory is freed once the model's sessions are closed too. NULL is fine. */
void qnn_llama_model_close(qnn_llama_model *model);

/* ---- Sessions ---- */

/* A conversation with a KV cache of its own.
 *
 *     system          The system prompt. By default the pack's, whose cache is computed already.
 *     overflow        When the context is full: "error" (the default), or "slide", by which the model stops
 *                     seeing the oldest turns. They stay in the session's messages.
 *     adapter         The NAME of the pack's adapters/NAME.safetensors
 *     template_args   Variables for the chat template, such as {"enable_thinking": false}
 *     token_by_token  true prefills on the decode graph alone
 */
qnn_llama_status qnn_llama_session_open(const qnn_llama_model *model, const char *options,
                                        qnn_llama_session **session);

/* A JSON object: messages, tokens (the ids in the cache), dropped_turns and dropped_tokens (what has slid out of
 * the model's view), and the date that the chat template prints. */
qnn_llama_status qnn_llama_session_state(qnn_llama_session *session, char **state);

/* NULL is fine. */
void qnn_llama_session_close(qnn_llama_session *session);

/* Prepares an image for a model that sees, and gives its id. The pixels aren't used after the call.
 *
 * They are bytes of an upright image of at most 80 megapixels, with rows `stride` bytes apart: RGB for 3 channels,
 * or for 4 RGBA that isn't premultiplied. White goes behind what is transparent.
 *
 * The next chat names the id in its option `images`, or in a message's content as a part {"type": "image", "id"}.
 * The session then encodes the image once, and keeps it for as long as the conversation has it.
 */
qnn_llama_status qnn_llama_add_image(qnn_llama_session *session, const uint8_t *pixels, size_t width,
                                     size_t height, size_t channels, size_t stride, char **id);

/* The next part of a reply, in whole characters. Either string may be empty, and may hold a zero byte if the
 * model wrote one. They are valid until the callback returns. */
typedef struct qnn_llama_piece {
    const char *text;
    size_t text_size;
    const char *reasoning; /* what a reasoning model writes before its answer */
    size_t reasoning_size;
    const char *logprobs; /* a JSON array, for the tokens since the last piece; NULL if there are none */
} qnn_llama_piece;

/* Runs on the calling thread, and must not throw. Anything but 0 cancels the reply. */
typedef int (*qnn_llama_callback)(void *user, const qnn_llama_piece *piece);

/* Answers the user's next message. `callback` may be NULL.
 *
 *     max_new_tokens     The longest reply
 *     temperature        0 always takes the likeliest token
 *     top_k, top_p, min_p, seed, repetition_penalty, frequency_penalty, presence_penalty
 *     logit_bias         What to add to some tokens' logits, such as {"198": -100}
 *     stop               A string, or an array of them, at which the reply ends
 *     json_schema        A schema that the answer must follow
 *     choice, regex      Or an array of the only answers allowed, or a regular expression
 *     tools              An array of tools in OpenAI's form, for the chat template. A call's arguments fit its schema
 *     tool_choice        "auto", "none", "required", or the tool to call: its name, or an object as OpenAI's
 *     images             An array of ids from qnn_llama_add_image, which come before the text
 *     template_args      Variables for the chat template, over the session's
 *     reasoning_budget   Closes the reasoning after this many tokens
 *     logprobs           Gives each token's logprob, and those of this many others
 *     skip_special_tokens     false shows special tokens in the text
 *     continue_final_message  true goes on with a last message that is the assistant's
 *     speculate          false verifies no drafts. The text is the same, in more calls of the NPU.
 *
 * Sampling options that are left out take the value in the model's generation_config.json, if it has one.
 * `reply` is a JSON object with the fields of `qnn-llama run --json`: text, reasoning, tool_calls, content (the
 * text without the calls), tokens, logprobs, end_logprob, finish_reason ("stop", "stop_string", "length",
 * "context_full" or "cancelled"), dropped_tokens and stats.
 */
qnn_llama_status qnn_llama_chat(qnn_llama_session *session, const char *message, const char *options,
                                qnn_llama_callback callback, void *user, char **reply);

/* The same for a JSON array of {"role", "content"}, which replaces the conversation. What the cache already
 * holds of it isn't computed again, so this is how to edit a turn, retry one, or give a tool's result. */
qnn_llama_status qnn_llama_chat_messages(qnn_llama_session *session, const char *messages, const char *options,
                                         qnn_llama_callback callback, void *user, char **reply);

/* Continues text with no chat template. The conversation's messages aren't used or changed. */
qnn_llama_status qnn_llama_complete(qnn_llama_session *session, const char *text, const char *options,
                                    qnn_llama_callback callback, void *user, char **reply);

/* The same for token ids. */
qnn_llama_status qnn_llama_complete_ids(qnn_llama_session *session, const uint32_t *ids, size_t count,
                                        const char *options, qnn_llama_callback callback, void *user,
                                        char **reply);

/* Appends ids to the cache, and writes the logits after the last. `logit_count` must be the vocabulary's size. */
qnn_llama_status qnn_llama_feed(qnn_llama_session *session, const uint32_t *ids, size_t count, float *logits,
                                size_t logit_count);

/* Announces the next reply, so that a qnn_llama_cancel from now on ends it, even before it starts. Call it on the
 * thread that cancels, before handing the reply to another. It doesn't block. */
void qnn_llama_begin(const qnn_llama_session *session);

/* Ends the reply that is being generated, after the NPU's running call. That reply succeeds, with what it has
 * said so far. With no reply under way or announced, this does nothing. It is safe in a signal handler. */
void qnn_llama_cancel(const qnn_llama_session *session);

/* Takes back the user's last message and all after it, and gives that message. */
qnn_llama_status qnn_llama_undo(qnn_llama_session *session, char **message);

/* Forgets everything but the system prompt. */
qnn_llama_status qnn_llama_reset(qnn_llama_session *session);

/* Writes the conversation and its cache, atomically. It replaces no file but a saved session. */
qnn_llama_status qnn_llama_save(qnn_llama_session *session, const char *path);

/* Becomes a session that this library or Python saved with the same model and adapter, with no prefill. */
qnn_llama_status qnn_llama_restore(qnn_llama_session *session, const char *path);

#ifdef __cplusplus
}
#endif

#endif
