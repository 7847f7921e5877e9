<?xml version="1.0" encoding="utf-8"?>
<resources>
    <style name="App" parent="android:Theme.Material.NoActionBar">
        <item name="android:colorAccent">#AEB8FF</item>
        <item name="android:colorBackground">#12131A</item>
        <item name="android:colorBackgroundFloating">#242631</item>
        <item name="android:statusBarColor">#12131A</item>
        <item name="android:windowLightStatusBar">false</item>
    </style>
</resources>
