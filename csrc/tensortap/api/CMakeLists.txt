tensortap_library(api hook.cpp model.cpp optimizer.cpp session.cpp trial.cpp)
target_link_libraries(tensortap_api PUBLIC tensortap_modules PRIVATE tensortap_capture)

# The two targets that users link.
add_library(tensortap INTERFACE)
add_library(tensortap::tensortap ALIAS tensortap)
target_link_libraries(tensortap INTERFACE tensortap_interception tensortap_api)

add_library(tensortap_no_interception INTERFACE)
add_library(tensortap::no_interception ALIAS tensortap_no_interception)
target_link_libraries(tensortap_no_interception INTERFACE tensortap_interception_off tensortap_api)
set_target_properties(tensortap_no_interception PROPERTIES EXPORT_NAME no_interception)
