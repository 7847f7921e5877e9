plugins {
    id("com.android.application") version "9.0.1" // it compiles Kotlin too
    kotlin("plugin.serialization") version "2.2.10"
}

android {
    namespace = "qnn.llama.sample"
    compileSdk = 36

    defaultConfig {
        minSdk = 30
        targetSdk = 36
        versionCode = 1
    }

    buildTypes.getByName("release") {
        isMinifyEnabled = true
        proguardFiles(getDefaultProguardFile("proguard-android-optimize.txt"))
        signingConfig = signingConfigs.getByName("debug")
    }

    // The runtime opens ONNX Runtime and QNN by their paths, so they must be unpacked from the APK.
    packaging.jniLibs.useLegacyPackaging = true
}

dependencies {
    implementation("qnn.llama:qnn-llama:0.2.0")
}
