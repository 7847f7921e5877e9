pluginManagement {
    repositories {
        mavenCentral()
        google()
    }
}

val runtime = providers.gradleProperty("runtime").orNull
    ?: error("Name the folder that `qnn-llama build-runtime --target android` wrote: -Pruntime=DIR")

dependencyResolutionManagement {
    repositories {
        maven(settingsDir.resolve(runtime).resolve("maven"))
        mavenCentral()
        google()
    }
}

rootProject.name = "qnn-llama-sample"
