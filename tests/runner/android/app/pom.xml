<?xml version="1.0" encoding="UTF-8"?>
<!-- tests/support/kotlin.py builds this, with the POMs of the library and of its tests beside it. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>qnn.llama</groupId>
    <artifactId>tests</artifactId>
    <version>0.2.0</version>
    <relativePath>tests.xml</relativePath>
  </parent>
  <artifactId>app-tests</artifactId>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.robolectric</groupId>
      <artifactId>robolectric</artifactId>
      <version>4.18.1</version>
    </dependency>
  </dependencies>
</project>
