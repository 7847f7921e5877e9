@file:OptIn(ExperimentalSerializationApi::class)

package qnn.llama

import kotlinx.serialization.ExperimentalSerializationApi
import kotlinx.serialization.SerialInfo

/** Tells the model what a class, a property or an enum's entry means. */
@SerialInfo
@Target(AnnotationTarget.CLASS, AnnotationTarget.PROPERTY)
annotation class Description(val text: String)

/** The least and the most that the model may write: a number's value, a text's length, or a list's size. */
@SerialInfo
@Target(AnnotationTarget.PROPERTY)
annotation class Bounds(val min: Long = Long.MIN_VALUE, val max: Long = Long.MAX_VALUE)
