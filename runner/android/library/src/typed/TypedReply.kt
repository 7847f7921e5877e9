package qnn.llama

/** What [Session.chatAs] returns: the app's own value, and the reply that it was read from. */
data class TypedReply<out T>(val value: T, val reply: Reply)
