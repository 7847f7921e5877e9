<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="qnn.llama">

    <!-- The CPU needs Android 11, and the NPU 12. On earlier ones the app installs, and is told so. -->
    <uses-sdk android:minSdkVersion="26" />

    <application>
        <!-- The vendor's channel to the NPU. Phones with other chips lack it, and may still install the app. -->
        <uses-native-library android:name="libcdsprpc.so" android:required="false" />
    </application>
</manifest>
