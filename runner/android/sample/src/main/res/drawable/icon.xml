<?xml version="1.0" encoding="utf-8"?>
<adaptive-icon xmlns:android="http://schemas.android.com/apk/res/android">
    <background>
        <color android:color="#4355D6" />
    </background>
    <foreground>
        <vector android:width="108dp" android:height="108dp" android:viewportWidth="108" android:viewportHeight="108">
            <path android:fillColor="#FFFFFF" android:pathData="M43,37h22a9,9 0,0 1,9 9v12a9,9 0,0 1,-9 9h-21l-10,8v-29a9,9 0,0 1,9 -9z" />
        </vector>
    </foreground>
</adaptive-icon>
