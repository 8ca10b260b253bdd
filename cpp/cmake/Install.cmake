# What `cmake --install` installs.
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/te_overlap")
set(compat_dir "${CMAKE_INSTALL_INCLUDEDIR}/te_overlap/compat")
set(core_archive "${CMAKE_INSTALL_LIBDIR}/libte_overlap_core.a")

install(TARGETS te_overlap te_overlap_static EXPORT te_overlapTargets)
install(FILES "${bridge_ARCHIVE}" TYPE LIB RENAME libte_overlap_core.a)
install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY cpp/compat/include cpp/compat/without-nccl DESTINATION "${compat_dir}")
install(EXPORT te_overlapTargets NAMESPACE te_overlap:: DESTINATION "${package_dir}")

configure_package_config_file(
  cpp/cmake/te_overlapConfig.cmake.in package/te_overlapConfig.cmake
  INSTALL_DESTINATION "${package_dir}" PATH_VARS compat_dir core_archive)
write_basic_package_version_file(package/te_overlapConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES cpp/cmake/Layout.cmake cpp/cmake/TransformerEngine.cmake
              "${PROJECT_BINARY_DIR}/package/te_overlapConfig.cmake"
              "${PROJECT_BINARY_DIR}/package/te_overlapConfigVersion.cmake"
        DESTINATION "${package_dir}")
