<?xml version="1.0" encoding="utf-8"?>
<resources>
    <style name="App" parent="android:Theme.Material.Light.NoActionBar">
        <item name="android:colorAccent">#4355D6</item>
        <item name="android:colorBackground">#F3F4FA</item>
        <item name="android:colorBackgroundFloating">#FFFFFF</item>
        <item name="android:statusBarColor">#F3F4FA</item>
        <item name="android:windowLightStatusBar">true</item>
    </style>
</resources>
