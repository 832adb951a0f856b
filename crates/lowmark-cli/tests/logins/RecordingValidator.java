import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerExtensionsValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;

/** Takes any OAUTHBEARER token, and writes it and each extension to a file, for a test to check. */
public class RecordingValidator implements AuthenticateCallbackHandler {
    @Override
    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    @Override
    public void handle(Callback[] callbacks) throws IOException {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback login) {
                write("token " + login.tokenValue());
                long end = System.currentTimeMillis() + 900_000;
                login.token(new BasicOAuthBearerToken(login.tokenValue(), Set.of(), end, "ann", null));
            } else if (callback instanceof OAuthBearerExtensionsValidatorCallback extensions) {
                for (var extension : extensions.inputExtensions().map().entrySet()) {
                    write("extension " + extension.getKey() + "=" + extension.getValue());
                }
            }
        }
    }

    private static synchronized void write(String line) throws IOException {
        Path file = Path.of(System.getProperty("recorded.logins"));
        Files.writeString(file, line + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
    }

    @Override
    public void close() {}
}
