/* qnn-llama's C API: chat with a pack on a Snapdragon's NPU, or on any CPU. Link with -lqnn_llama.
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
 * Threads   A model may be used from many threads at once; its sessions then take turns on the engine. A session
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
    QNN_LLAMA_PACK = 2,             /* The folder is no pack that this library can read. */
    QNN_LLAMA_ENGINE = 3,           /* An engine or its libraries failed. The call may be tried again. */
    QNN_LLAMA_CONTEXT_OVERFLOW = 4, /* The prompt doesn't fit the context. */
    QNN_LLAMA_BUSY = 5,             /* The session is in the middle of another call. */
    QNN_LLAMA_INTERNAL = 6,         /* A fault in this library. */
    QNN_LLAMA_UNSUPPORTED = 7,      /* This device can run none of the pack's chips. */
    QNN_LLAMA_MISSING = 8,          /* Files of the pack are absent. */
    QNN_LLAMA_DAMAGED = 9           /* Files of the pack have the wrong size or checksum. */
} qnn_llama_status;

/* The cause and remedy of this thread's last failure. It is valid until this thread's next failure. */
const char *qnn_llama_last_error(void);

/* The same failure as a JSON object: its kind and message, and what that names. Missing and damaged files have
 * `paths` and the `bytes` to fetch, an unsupported device its `soc` and the pack's `socs`, and an overflow the
 * prompt's `tokens` and the `context`. */
const char *qnn_llama_last_error_json(void);

/* Such as "0.2.0". */
const char *qnn_llama_version(void);

/* Frees a string that a function of this library gave. NULL is fine. */
void qnn_llama_free(char *text);

/* ---- Models ---- */

/* Says which of a pack's chips, such as "SM8650,SM8750,cpu", this device would run, or fails as
 * QNN_LLAMA_UNSUPPORTED. It needs no file, and loads nothing. The options are qnn_llama_model_load's. */
qnn_llama_status qnn_llama_check_device(const char *socs, const char *options, char **soc);

/* The same once pack.json and pack.sha256 are there. A JSON object: soc, the `files` to fetch for this device, and
 * those that loading needs and are `missing` or of the wrong size. Each file has a path, a size and a sha256. */
qnn_llama_status qnn_llama_find_pack(const char *pack, const char *options, char **found);

/* Checks the folder that `qnn-llama pack --for app` made, and loads it: onto the NPU if one of its chips fits, and
 * else onto the CPU if it has that. On x86 a pack made with --emulator runs on Qualcomm's emulator.
 *
 *     kv_updater        "smart_mask" (the default, and the one that shares its cache with the NPU) or "shift_pointer"
 *     library_folder    Where ONNX Runtime and QNN are. By default beside this library. A process keeps the first
 *                       copies that it loads.
 *     skel_folder       Where QNN's libraries for the DSP are. By default in library_folder.
 *     more_folders      Folders with the pack's other files, if a store delivers it in parts
 *     soc               The chip, such as "SM8650", for a device that doesn't name it. "cpu" takes the CPU.
 *     allow_cpu         false fails as QNN_LLAMA_UNSUPPORTED where no NPU fits
 *     threads           For the CPU. By default about the fast cores.
 *     verify            false skips the checksums, which read every file once. Sizes are checked either way.
 *     power             QNN's performance mode during a reply: "burst" (the default), "sustained_high_performance",
 *                       "high_performance", "balanced", "low_balanced", "high_power_saver", "power_saver",
 *                       "low_power_saver" or "extreme_power_saver". It is lowered a second after the last call.
 *     provider_options  Strings for ONNX Runtime's QNN plugin, such as {"rpc_control_latency": "0"}
 */
qnn_llama_status qnn_llama_model_load(const char *pack, const char *options, qnn_llama_model **model);

/* Runs on the calling thread. `stage` is "checking" and then "loading", each counted in bytes. While it is
 * checking, anything but 0 ends the load. */
typedef int (*qnn_llama_progress)(void *user, const char *stage, uint64_t done, uint64_t total);

qnn_llama_status qnn_llama_model_load_with_progress(const char *pack, const char *options,
                                                    qnn_llama_progress progress, void *user,
                                                    qnn_llama_model **model);

/* Loads a pack with those options, runs a stored text, and gives one page for a bug report, with none of your text.
 * If the test fails the status is QNN_LLAMA_ENGINE, and `page` is given all the same. Close other models first. */
qnn_llama_status qnn_llama_self_test(const char *pack, const char *options, char **page);

/* A JSON object: name, soc, engine ("npu" or "cpu"), context, vocabulary, adapters, system, has_template,
 * reads_images, emulated, shared_memory (false if every call copies the cache), load_seconds. */
qnn_llama_status qnn_llama_model_info(const qnn_llama_model *model, char **info);

/* The ids of plain text, as a JSON array. */
qnn_llama_status qnn_llama_tokenize(const qnn_llama_model *model, const char *text, char **ids);

/* An embedding model's vectors for `count` texts, one after the other. `value_count` must be `count` times the
 * `dimensions` of qnn_llama_model_info. `options` may have a `prompt_name`. `counts`, unless it is NULL, gets a JSON
 * object with each text's `tokens` that were read, those that were `cut`, and the `rows` that the graphs computed. */
qnn_llama_status qnn_llama_embed(const qnn_llama_model *model, const char *const *texts, size_t count,
                                 const char *options, float *vectors, size_t value_count, char **counts);

/* A reranker's score for each of `count` documents. The rest is as for qnn_llama_embed. */
qnn_llama_status qnn_llama_rerank(const qnn_llama_model *model, const char *query, const char *const *documents,
                                  size_t count, const char *options, float *scores, char **counts);

/* Gives memory back: the caches of the sessions that aren't in a call and, unless `weights` is 0, the graphs too.
 * No conversation is lost. The next call loads the graphs again from the pack's files, and prefills. */
qnn_llama_status qnn_llama_trim(const qnn_llama_model *model, int weights);

/* The model's memory is freed once the model's sessions are closed too. NULL is fine. */
void qnn_llama_model_close(qnn_llama_model *model);

/* ---- Sessions ---- */

/* A conversation with a KV cache of its own. Sessions with the same system prompt and tools prefill those once.
 *
 *     system          The system prompt. By default the pack's, whose cache is computed already.
 *     overflow        When the context is full: "error" (the default), or "slide", by which the model stops
 *                     seeing the oldest turns. They stay in the session's messages.
 *     adapter         The NAME of the pack's adapters/NAME.safetensors
 *     template_args   Variables for the chat template, such as {"enable_thinking": false}
 *     token_by_token  true prefills on the decode graph alone
 *     isolated        true shares no system prompt's cache, so that its speed tells nothing of other sessions
 *     priority        "foreground" (the default), or "background", whose reply pauses during any foreground one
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
 *     speculate          false verifies no drafts, which takes more calls. On an NPU the text is the same.
 *
 * Sampling options that are left out take the value in the model's generation_config.json, if it has one.
 * `reply` is a JSON object with the fields of `qnn-llama run --json`: text, reasoning, tool_calls, content (the
 * text without the calls), tokens, logprobs, end_logprob, finish_reason ("stop", "stop_string", "length",
 * "context_full" or "cancelled"), engine, dropped_tokens and stats.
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

/* The length of the prompt that qnn_llama_chat_messages would read, before any sliding. It changes nothing. */
qnn_llama_status qnn_llama_count_tokens(qnn_llama_session *session, const char *messages, const char *options,
                                        size_t *count);

/* Appends ids to the cache, and writes the logits after the last. `logit_count` must be the vocabulary's size. */
qnn_llama_status qnn_llama_feed(qnn_llama_session *session, const uint32_t *ids, size_t count, float *logits,
                                size_t logit_count);

/* Announces the next reply, so that a qnn_llama_cancel from now on ends it, even before it starts. Call it on the
 * thread that cancels, before handing the reply to another. It doesn't block. */
void qnn_llama_begin(const qnn_llama_session *session);

/* Ends the reply that is being generated, after the engine's running call. That reply succeeds, with what it has
 * said so far. With no reply under way or announced, this does nothing. It is safe in a signal handler. */
void qnn_llama_cancel(const qnn_llama_session *session);

/* Takes back the user's last message and all after it, and gives that message. */
qnn_llama_status qnn_llama_undo(qnn_llama_session *session, char **message);

/* Forgets everything but the system prompt. */
qnn_llama_status qnn_llama_reset(qnn_llama_session *session);

/* Writes the conversation and its cache, atomically. It replaces no file but a saved session. */
qnn_llama_status qnn_llama_save(qnn_llama_session *session, const char *path);

/* Becomes a session that this library or Python saved with the same adapter. That takes no prefill, unless the
 * model has been updated since. Then the next reply prefills it, and a conversation with images is refused. */
qnn_llama_status qnn_llama_restore(qnn_llama_session *session, const char *path);

/* Takes the next bytes, and returns 0 unless it failed. */
typedef int (*qnn_llama_writer)(void *user, const uint8_t *bytes, size_t size);
/* Fills up to `size` bytes, and returns how many: 0 at the end, and less than that if it failed. */
typedef ptrdiff_t (*qnn_llama_reader)(void *user, uint8_t *bytes, size_t size);

/* The same two through callbacks, so that an app can encrypt. The bytes pass through memory, and touch no file. */
qnn_llama_status qnn_llama_save_to(qnn_llama_session *session, qnn_llama_writer writer, void *user);
qnn_llama_status qnn_llama_restore_from(qnn_llama_session *session, qnn_llama_reader reader, void *user);

#ifdef __cplusplus
}
#endif

#endif
